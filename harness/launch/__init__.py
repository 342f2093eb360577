"""Starts and watches the ranks of one trial.

`ps` and `top` show what each process is:

- `harness: fork server` has imported torch once, and forks this machine's monitors.
- `harness: monitor of rank 0` is the rank's parent. It relays output, reports how the rank ended,
  and kills it when the command is gone.
- `harness: rank 0 of 2` trains. `harness: child of rank 0 of 2` is a loader's worker, or the like.
- `harness: logger of rank 0` writes the log under an external launch, where ranks keep their names.

If the ranks have not all met within two seconds of a stop signal, the run ends with no checkpoint.
"""
