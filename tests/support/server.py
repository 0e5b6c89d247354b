"""A server script in a process of its own, on a free loopback port."""

import re
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(script, *arguments):
    """Gives the API's base URL."""
    command = [sys.executable, str(script), "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"at (http://\S+)", log)):
                line = process.stderr.readline()
                assert line, f"the server did not start:\n{log}"
                log += line
            yield found[1]
        finally:
            process.terminate()
