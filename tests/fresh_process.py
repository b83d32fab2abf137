"""Runs a script in a process that no earlier test has touched."""

import json
import os
import subprocess
import sys


def run_python(script: str, *arguments: str):
    """What the script prints, as JSON. It can import the tests' modules."""
    command = [sys.executable, "-c", script, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
