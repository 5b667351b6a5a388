"""Become the program that a file describes, with its environment and its output streams.

mpiexec.gforker refuses an environment of about 200 variables, and cuts lines that it forwards, so
`mge-syncbn run` keeps both away from it. This file is run by its path, and needs only the standard
library.
"""

import json
import os
import sys

if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        command, variables, streams = json.load(file)
    for number, stream in enumerate(streams, start=1):
        os.dup2(stream, number)
        os.close(stream)
    variables |= {name: text for name, text in os.environ.items() if name.startswith("PMI_")}
    os.execve(command[0], command, variables)
