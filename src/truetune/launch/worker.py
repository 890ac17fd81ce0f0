"""A rank that `launch` started. It prints no error: it leaves it in the mailbox, and the launcher shows the first."""

import json
import os
import sys
import time
import traceback
from pathlib import Path

from truetune.checkpoint.run import write_json
from truetune.errors import TruetuneError
from truetune.launch.quiet import quiet_libraries
from truetune.recipe import read


def main(mailbox: Path) -> None:
    rank = int(os.environ["RANK"])
    try:
        quiet_libraries()
        from truetune.training.rank import run_rank

        run = run_rank(read.from_tree(json.loads((mailbox / "recipe.json").read_text())))
        if rank == 0:
            (mailbox / "run").write_text(str(run.path))
        return
    except TruetuneError as error:
        code, message = error.exit_code, str(error)
    except KeyboardInterrupt:
        code, message = 1, "Stopped by SIGINT before the run had finished."
    except Exception:
        code, message = 1, f"Rank {rank} failed.\n{traceback.format_exc().rstrip()}"
    write_json(mailbox / f"{rank}.error", {"exit_code": code, "message": message, "time": time.time()})
    sys.stdout.flush()
    os._exit(code)  # an orderly exit would wait for collectives that will never finish


if __name__ == "__main__":
    main(Path(sys.argv[1]))
