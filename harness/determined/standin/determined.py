"""What `import determined` finds while this folder is first on the path.

Being a file, it also serves the processes that inherit the path: ranks, and a loader's workers.
"""

from harness.determined.imports import take_the_name

take_the_name()
