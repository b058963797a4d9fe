"""Random operations on many threads, in a child process that may crash or hang.

The parent (`runner.py`) and the child (`child.py`) talk through files in a temporary folder,
because those survive a crash:

    plan        the parent writes which workload to run, for how long, and the seed
    log         each of the child's threads notes every operation before it starts it; the parent
                takes a thread whose entry has stopped changing to be hung
    output      the child's standard output and error, where `faulthandler` prints the stacks
    fault       if an exception was raised, its summary, and in `traceback` its frames
    result      if all went well, how often each operation ran
"""
