"""Predicts with a trained trial, and joins the outputs or streams them into a file."""
