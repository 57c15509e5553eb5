"""A script that outlives the harness just long enough to end its children, even after SIGKILL.

It reads `+PID` and `-PID` from a pipe that only the harness holds open.
"""

import sys

leaders: set[int] = set()
for line in sys.stdin:
    (leaders.add if line[0] == "+" else leaders.discard)(int(line[1:]))

if leaders:
    import site  # the interpreter starts without it, which saves time on every run

    site.main()
    sys.path.insert(0, sys.argv[1])
    from harness.system.process import end_tree

    for leader in leaders:
        end_tree(leader)
