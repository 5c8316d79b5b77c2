"""The command line's options."""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NoReturn

from slicewise import __version__
from slicewise.training.settings import Settings
from slicewise_data.core.errors import UsageError, unknown_name


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _Command(_Parser):
    """The parser of one command, which names an option that it does not have."""

    def __init__(self, **options: Any) -> None:
        self.known: list[str] = []
        super().__init__(**options)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        self.known += action.option_strings
        return action

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # argparse would report a mistyped option as a required one that is missing.
        for argument in args:
            option = argument.partition("=")[0]
            if option.startswith("--") and len(option) > 2 and option not in self.known:
                raise unknown_name("option", option, self.known)
        return super().parse_known_args(args, namespace)


class _Collect(argparse.Action):
    """Gathers `KEY=VALUE` arguments, or options that are settings, into one dictionary."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        key, separator, text = (self.const, "=", values) if self.const else values.partition("=")
        if not separator:
            parser.error(f"{option_string} takes KEY=VALUE, not '{values}'")
        is_text = self.const in ("structures", "channels", "unlabelled", "cache_dir", "finetune", "licence", "credit")
        setattr(namespace, self.dest, {**getattr(namespace, self.dest), key: text if is_text else _literal(text)})


def _literal(text: str) -> Any:
    """JSON where it is JSON, a list where it has commas, and otherwise text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return (
            [_literal(part.strip()) for part in text.strip("[]").split(",")] if "," in text or text[:1] == "[" else text
        )


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _positive(text: str) -> float:
    if not isinstance(value := _literal(text), int | float) or not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0")
    return value


def _share(text: str) -> float:
    if not isinstance(value := _literal(text), int | float) or not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0 to 1")
    return value


def make_parser() -> argparse.ArgumentParser:
    """The parser of `slicewise` and of each of its commands."""
    parser = _Parser(
        prog="slicewise", description="Train a segmentation model on your own scans, then run it over DICOM studies."
    )
    parser.add_argument("--version", action="version", version=f"slicewise {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_Command)

    def command(name: str, summary: str, output: str | None = None) -> _Command:
        sub = commands.add_parser(name, help=summary, description=summary)
        if output != "":
            sub.add_argument(
                "--output_dir",
                type=_path,
                required=output is None,
                default=output,
                help="default: %(default)s" if output else None,
            )
        return sub

    command("demo", "train, segment and score on synthetic CTs", "slicewise_demo")

    check = command("check", "list a data set's problems, draw its labels and explain its plan", "slicewise_check")
    check.add_argument("dataset_dir", metavar="DATASET", type=_path)
    check.add_argument("--structures", help="only these, separated by commas, or those of a structures.csv")
    _add_channels(check)
    check.add_argument("--minutes", type=_positive, help="the training time to plan for")

    convert = command("convert", "turn DICOM into NIfTI, and RTSTRUCT or SEG into label maps")
    convert.add_argument("source", metavar="INPUT", type=_path)
    convert.add_argument("--structures", help="only these, separated by commas")
    convert.add_argument("--slices", choices=("png", "npy"), help="also write each windowed slice")
    convert.add_argument("--window", type=_literal, help="for the slices: a preset, or [lowest,highest]")
    convert.add_argument("--size", type=int, help="resize the slices to this many pixels a side")
    _add_channels(convert)
    _add_filters(convert)

    _add_one_network(command("train", "train a network and write a bundle"))
    summary = "train a model for each fold of patients, and score each case by the one that never saw it"
    _add_one_network(command("crossvalidate", summary))

    segment = command("segment", "segment every scan in a file, folder, zip or DICOMweb server")
    segment.add_argument("models", metavar="MODEL", nargs="+", help="a trained bundle; several make an ensemble")
    segment.add_argument("source", metavar="INPUT")
    _add_results(segment)
    _add_filters(segment)
    segment.add_argument("--study_uid", help="from a server: only these StudyInstanceUIDs, separated by commas")
    segment.add_argument("--study_date", help="from a server: only this YYYYMMDD, or the range YYYYMMDD-YYYYMMDD")
    segment.add_argument("--store", help="send these back to the server: any of seg, rtstruct and sr")
    segment.add_argument("--scheduler", metavar="ADDRESS", help="spread the batch over this Dask scheduler's workers")
    _add_runtime(segment)

    _add_listening(command("listen", "receive series by C-STORE, segment them, and send the results on"))

    evaluate = command("evaluate", "score a model, or a folder of masks, against labels")
    evaluate.add_argument("models", metavar="MODEL", nargs="+", help="a trained bundle, several, or a folder of masks")
    evaluate.add_argument("--dataset_dir", type=_path, required=True)
    evaluate.add_argument("--tolerance_mm", type=float, help="of surface Dice; default: 2")
    _add_runtime(evaluate)

    _add_training(command("compare", "train every network on one split and budget, and name the one to use"), 10)

    importing = command("import", "turn a published Swin-Unet or ACSNet checkpoint into a bundle")
    importing.add_argument("template", metavar="ARCH", choices=("swin_unet", "acsnet"))
    importing.add_argument("checkpoint", metavar="CHECKPOINT", type=_path)
    importing.add_argument("--labels", help="the structures' names in the order of the outputs, separated by commas")
    importing.add_argument("--plan", action=_Collect, default={}, metavar="KEY=VALUE", help="change the preprocessing")
    importing.add_argument("--overwrite", action="store_true", help="replace a trained model in output_dir")

    export = command("export", "write a model as ONNX, which segments without torch")
    export.add_argument("model", metavar="MODEL")
    _add_trust(export)

    label = command(
        "label", "serve models to 3D Slicer through MONAI Label, and learn from corrections", "slicewise_label"
    )
    label.add_argument("models", metavar="MODEL", nargs="+", help="trained bundles, or templates with --labels")
    label.add_argument("--studies", required=True, help="a folder of DICOM, NIfTI or NRRD scans, or a DICOMweb URL")
    label.add_argument("--labels", help="for a template: the structures' names, separated by commas")
    label.add_argument("--port", type=int, default=8000)
    label.add_argument("--store", action="store_true", help="also send each saved label to the DICOMweb server as SEG")
    _add_trust(label)
    return parser


def _add_channels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--channels", help="the series of each study that make one scan, as in T1,T2 or CT,PT")


def _add_results(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--formats", help="of nifti, seg, rtstruct, sr and probabilities; by default the first three")
    parser.add_argument(
        "--min_confidence",
        type=_share,
        help="skip a scan whose mask is expected to have a lower Dice; 0 takes every scan",
    )
    parser.add_argument("--send", metavar="AET@HOST:PORT", help="send the DICOM results there by C-STORE")
    parser.add_argument("--send_tls", action="store_true", help="send with TLS")
    parser.add_argument("--aet", default="SLICEWISE", help="our own AE title; default: %(default)s")
    parser.add_argument("--tls_cert", type=_path, help="our own certificate, as PEM; `listen` then takes only TLS")
    parser.add_argument("--tls_key", type=_path, help="its key, unless that is in the same file")
    parser.add_argument("--tls_ca", type=_path, help="the authority that must have signed the other side's certificate")


def _add_listening(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="trained bundles; each gets what suits it")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on; default: %(default)s")
    parser.add_argument("--port", type=int, default=11112, help="default: %(default)s")
    parser.add_argument("--allow", help="the calling AE titles to take, separated by commas; needed with --host")
    parser.add_argument("--series_description", help="only series whose description holds one of these")
    for name, default, what in (
        ("quiet_seconds", 30, "how long a series must have had no new image"),
        ("keep_minutes", 60, "how long a finished study's images are kept, in case late slices come"),
        ("spool_gb", 20, "the most gigabytes of images to hold"),
    ):
        parser.add_argument(f"--{name}", type=_positive, default=default, help=f"{what}; default: %(default)s")
    parser.add_argument("--take_incomplete", action="store_true", help="also segment a series that lacks images")
    _add_results(parser)
    _add_runtime(parser)


def _add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--series_description", help="only series whose description holds one of these, separated by commas"
    )
    parser.add_argument("--series_uid", help="only these SeriesInstanceUIDs, separated by commas")


def _add_runtime(parser: argparse.ArgumentParser) -> None:
    # None leaves the choice to the bundle's config.
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--precision", help="auto, or float32 for the reference result")
    parser.add_argument("--flips", action=argparse.BooleanOptionalAction, help="average over the plan's flips")
    parser.add_argument(
        "--any_size", action="store_true", default=None, help="also take scans far wider than the training scans"
    )
    _add_trust(parser)


def _add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust_config", action="store_true", help="run a bundle's edited config, and any code in it")


def _add_one_network(parser: _Command) -> None:
    parser.add_argument("template", metavar="ARCH", help="swin_unet, acsnet, s_mlp, cdca_deeplab, or a bundle's folder")
    _add_training(parser, None)
    _add_trust(parser)
    parser.add_argument("--recipe", help="default, or the article's: paper")
    for name, what in (("plan", "a field of the plan"), ("network", "an option of the network")):
        parser.add_argument(
            f"--{name}", action=_Collect, default={}, metavar="KEY=VALUE", help=f"set {what}; may be repeated"
        )


def _add_training(parser: _Command, minutes: float | None) -> None:
    parser.add_argument("--dataset_dir", type=_path, required=True)
    parser.add_argument("--minutes", type=_positive, default=minutes, help="bounds the whole command")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--overwrite", action="store_true", help="replace a trained model in output_dir")
    group = parser.add_argument_group("settings")
    for name, field in Settings.model_fields.items():
        parser.known.append(f"--{name}")
        group.add_argument(
            f"--{name}",
            action=_Collect,
            dest="settings",
            const=name,
            default={},
            metavar="VALUE",
            help=field.description,
        )
