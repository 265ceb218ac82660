import json
from itertools import count
from pathlib import Path

_names = count()


def write_run(test_envs, checkpoints, *, root="sweep", done=True, domains=("a", "b", "c"), extra=None, **args):
    """Each checkpoint is (source validation, test, oracle's validation), or such a triple by variant."""

    def accuracies(validation, test, oracle=0.5):
        held_out = {f"env{d}_{part}_acc": value for d in test_envs for part, value in (("in", test), ("out", oracle))}
        return {f"env{d}_out_acc": validation for d in range(len(domains))} | held_out

    args = {"dataset": "Toy", "algorithm": "ERM", "trial_seed": 0, "hparams_seed": 0, "seed": 0, "steps": 10} | args
    folder = Path(root, f"run{next(_names)}")
    folder.mkdir(parents=True)
    with (folder / "results.jsonl").open("w") as file:
        for step, scores in enumerate(checkpoints):
            scores = scores if isinstance(scores, dict) else {"": scores}
            record = {"args": args | {"test_envs": test_envs}, "step": step, "domains": domains, "loss": 1.0}
            record["variants"] = {name: accuracies(*triple) for name, triple in scores.items() if name}
            print(json.dumps(record | accuracies(*scores.get("", (0.5, 0.5))) | (extra or {})), file=file)
    if done:
        (folder / "done").touch()
    return folder
