"""Scripts that have a loop of their own: `harness.init()`, and what it shares with other layers.

`host.py` gives a script its ranks and its run, whoever started it. `loop.py` lets the script take
the steps of the one training loop, and `context.py` is what the script sees of that. `resuming.py`
brings a script back to its checkpoint, and `windows.py` takes the steps that it leaves untaken.
"""
