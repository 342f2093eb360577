"""Predicts with a trained trial, and joins the outputs or streams them into a file.

On the ranks, `ranks.py` makes the pass over the loader that `order.py` has put in order, and
`outputs.py` turns what `predict_batch` returns into plain data. Where those outputs arrive,
`columns.py` splits them into columns, and joins them in memory or hands them to `file.py`. The
file formats are in `formats.py` and `parquet.py`, and keep the batches in a `Spool` meanwhile.
"""
