"""Runs a featmix command on the emulated GPU: python -m tests.emulated_gpu train aug=moex."""

import sys

from featmix.cli.main import main
from tests.emulated_gpu.device import emulating, why_unavailable

if reason := why_unavailable():
    sys.exit(reason)
with emulating() as gpu:
    code = main(sys.argv[1:])
print(f"The emulated GPU got {gpu.launches:,} launches and {gpu.replays:,} graph replays.")
sys.exit(code)
