"""`ranks.py swift|megatron RECIPE FLAGS`: ms-swift's own way into torchrun, with our program in each rank."""

import sys

if __name__ == "__main__":
    from swift.cli.main import cli_main

    program, sys.argv[1] = sys.argv[1], "rlhf"
    cli_main({"rlhf": f"swift_omni_grpo.host.entry.{program}_rlhf"}, is_megatron=program == "megatron")
