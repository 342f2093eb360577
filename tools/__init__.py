"""The programs behind the Makefile's targets. None is part of the installed package."""
