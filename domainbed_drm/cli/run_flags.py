"""The options of a single run, which `train` and `launch` share. Their defaults are RunSpec's."""

import re

from domainbed_drm.cli.parsing import SECONDS, Parser, Value, choice, json_object, path, whole
from domainbed_drm.spec import EVAL_MODES, PRECISIONS


def add_plugin_flag(parser: Parser) -> None:
    parser.add_argument(
        "--plugin", action="extend", nargs="+", metavar="FILE_OR_MODULE", help="load algorithms, datasets and more"
    )


def add_device_flag(parser: Parser) -> None:
    device = Value(str, "auto, cpu, cuda or cuda:N", lambda name: re.fullmatch(r"auto|cpu|cuda(:\d+)?", name))
    parser.add_argument("--device", type=device, help="auto (default), cpu, cuda or cuda:N")


def add_run_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--data_dir", type=path, metavar="DIR", help="where the datasets are (default: datasets)")
    add("--hparams", type=json_object, metavar="JSON", help="hyperparameters to fix, as a JSON object")
    add("--steps", type=whole(1), metavar="N", help="training steps (default: the dataset's, 5,001)")
    add("--checkpoint_freq", type=whole(1), metavar="N", help="steps between evaluations (default: the dataset's)")
    add(
        "--holdout_fraction",
        type=Value(float, "a fraction above 0 and below 1, such as 0.2", lambda value: 0 < value < 1),
        metavar="F",
        help="the share of each domain that is kept for validation (default: 0.2)",
    )
    add(
        "--uda_holdout_fraction",
        type=Value(float, "a fraction from 0 to below 1", lambda value: 0 <= value < 1),
        metavar="F",
        help="the share of a held-out domain that is set aside as unlabelled (default: 0)",
    )
    add(
        "--task",
        type=choice("domain_generalization", "domain_adaptation"),
        help="domain_generalization (default) or domain_adaptation",
    )
    add(
        "--eval",
        type=choice(*EVAL_MODES),
        help="which splits each checkpoint scores: needed (default), all or selected",
    )
    add_device_flag(parser)
    add("--precision", type=choice(*PRECISIONS), help="fp32 (default, as in DomainBed), tf32 or bf16")
    parser.switch("compile", "train the encoder through torch.compile, with CUDA graphs on a GPU")
    add(
        "--loader_workers",
        type=whole(0, 256),
        metavar="N",
        help="image loader processes of a job (default: its cores, at most 8)",
    )
    add(
        "--cache_dir",
        type=path,
        metavar="DIR",
        help="for frozen features and decoded images (default: ~/.cache/domainbed_drm)",
    )
    add(
        "--image_cache_gb",
        type=Value(float, "a number of gigabytes, 0 or more", lambda value: 0 <= value < 1e9),
        metavar="GB",
        help="the most disk for decoded images in --cache_dir; 0 keeps none (default: 20)",
    )
    add("--save_interval", type=SECONDS, metavar="S", help="seconds between resumable checkpoints (default: 600)")
    parser.switch("skip_model_save", "write no model.pkl")
    parser.switch("save_best_model", "also write model_best.pkl, from the best source-validation step")
    parser.switch("save_model_every_checkpoint", "also write model_stepN.pkl at each evaluation")
    add_plugin_flag(parser)
