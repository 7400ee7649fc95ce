"""The process in which math-verify runs. It reads [gold, answer] from the socket that is its stdin, and replies there.

`9^9^9^9` holds the GIL, so no handler in Python can end it. The kernel ends a forked child when its CPU time is spent,
and the parent, which has the imports, forks another.
"""

import json
import logging
import os
import resource
import signal
import sys
from typing import Any

import psutil
from math_verify import LatexExtractionConfig, parse, verify

_SPARE_MEMORY = 1 << 30
_SOLUTION_SECONDS = 10
# The parser builds its tables, and SymPy imports its modules, on first use. Children inherit both.
_WARM_UP = [
    (r"\frac{\sqrt{2}}{2}+\sin(x)^2", r"2^{-1/2}+1-\cos^2 x"),
    (r"(-\infty, 3] \cup \{4, 5\}", r"1 < x \le 2\pi"),
    (r"\begin{pmatrix}1&2\\3&4\end{pmatrix}", r"y=3x^{2}-\log_2 8+|x|"),
]


def _parse(expression: str) -> Any:
    return parse(f"\\boxed{{{expression}}}", [LatexExtractionConfig()], parsing_timeout=None)


def _serve(seconds: float) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    wanted = psutil.Process().memory_info().vms + _SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (wanted if most == resource.RLIM_INFINITY else min(wanted, most), most))
    for line in sys.stdin:
        solution, answer = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, _SOLUTION_SECONDS)
        gold = _parse(solution)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        equal = verify(gold, _parse(answer), timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(sys.stdin.fileno(), b"equal" if equal else b"unequal")


def main(seconds: float) -> int:
    """Answer requests in a forked child, and fork another when one is killed for using `seconds` of CPU time."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    for gold, answer in _WARM_UP:
        verify(_parse(gold), _parse(answer), timeout_seconds=None)
    while child := os.fork():
        status = os.waitpid(child, 0)[1]
        if not os.WIFSIGNALED(status):
            return os.WEXITSTATUS(status)
        if os.WTERMSIG(status) == signal.SIGKILL:
            return 1  # not an answer's doing; if the child was idle, a reply now would go to the wrong question
        os.write(sys.stdin.fileno(), b"killed")
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _serve(seconds)
    return 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))
