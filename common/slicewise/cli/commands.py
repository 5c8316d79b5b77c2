"""What each command does with its options."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from slicewise.system.process import time_limit_start
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import UsageError
from slicewise_data.core.text import as_list, is_url


def run_demo(output_dir: Path) -> None:
    """`slicewise demo`."""
    from slicewise.commands.demo import demo

    demo(output_dir)


def run_check(
    dataset_dir: Path, output_dir: Path, structures: str | None, minutes: float | None, channels: str | None
) -> None:
    """`slicewise check`."""
    from slicewise.commands.check import check

    check(dataset_dir, output_dir, as_list(structures), minutes, channels)


def run_convert(
    source: Path,
    output_dir: Path,
    structures: str | None,
    slices: str | None,
    window: Any,
    size: int | None,
    channels: str | None,
    series_description: str | None,
    series_uid: str | None,
) -> None:
    """`slicewise convert`."""
    from slicewise.batch.converting import Converting
    from slicewise.batch.runner import find_scans, run_batch
    from slicewise.plan.windows import parse_windows
    from slicewise_data.datasets.inputs import Selection

    windows = parse_windows(window) if window else [None]
    if len(windows) > 1 or not 8 <= (size or 8) <= 8192 or ((window or size) and not slices):
        raise UsageError("--window takes one window, --size runs from 8 to 8192, and both go with --slices")
    task = Converting(output_dir, tuple(as_list(structures)), slices, windows[0], size)
    selection = Selection(as_list(series_description), as_list(series_uid), series=ChannelChoice.of(channels))
    run_batch(task, find_scans(source, output_dir, selection))


def run_train(template: str, dataset_dir: Path, output_dir: Path, settings: dict[str, Any], **options: Any) -> None:
    """`slicewise train`."""
    _check_training(dataset_dir, settings, template)

    from slicewise.commands.trusted import train

    train(template, dataset_dir, output_dir, began=time_limit_start(), **options, **settings)


def run_crossvalidate(
    template: str, dataset_dir: Path, output_dir: Path, settings: dict[str, Any], **options: Any
) -> None:
    """`slicewise crossvalidate`."""
    _check_training(dataset_dir, settings, template)

    from slicewise.commands.trusted import crossvalidate

    crossvalidate(template, dataset_dir, output_dir, began=time_limit_start(), **options, **settings)


def run_segment(
    models: list[str],
    source: str,
    output_dir: Path,
    formats: str | None,
    series_description: str | None,
    series_uid: str | None,
    study_uid: str | None,
    study_date: str | None,
    store: str | None,
    scheduler: str | None,
    send: str | None,
    send_tls: bool,
    aet: str,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_ca: Path | None,
    **runtime: Any,
) -> None:
    """`slicewise segment`."""
    if (send_tls and send is None) or ((tls_cert or tls_key or tls_ca) and not send_tls):
        raise UsageError("--tls_cert, --tls_key and --tls_ca go with --send_tls, and that goes with --send")

    from slicewise.batch.runner import run_batch
    from slicewise.batch.segmenting import job_of, scans_for
    from slicewise.inference.model import Model

    model = Model(models, **runtime)
    task, selection = job_of(model, output_dir.resolve(), formats, series_description, series_uid)
    if send is not None:
        from slicewise.node.network import Certificates
        from slicewise.node.sending import Courier, SegmentingAndSending

        tls = Certificates(tls_cert, tls_key, tls_ca).for_sending() if send_tls else None
        courier = Courier(send, aet, tls, task.output, task.formats)
        task = SegmentingAndSending(task.output, model, task.formats, courier=courier)
    units: list[Any]
    if is_url(source):
        from slicewise.batch.remote import find_remote_series, run_remote_batch

        run: Callable = run_remote_batch
        units = find_remote_series(task, source, selection, as_list(study_uid), study_date, as_list(store))
    elif study_uid or study_date or store:
        raise UsageError("--study_uid, --study_date and --store go with a DICOMweb URL")
    else:
        run, units = run_batch, scans_for(task.model, Path(source).expanduser().resolve(), output_dir, selection)
    if scheduler:
        from slicewise.batch.cluster import run_on_cluster

        run = partial(run_on_cluster, address=scheduler)
    run(task, units)


def run_listen(**options: Any) -> None:
    """`slicewise listen`."""
    from slicewise.cli.listening import run_node

    run_node(**options)


def run_evaluate(models: list[str], dataset_dir: Path, output_dir: Path, **options: Any) -> None:
    """`slicewise evaluate`."""
    from slicewise.commands.evaluate import evaluate

    evaluate(models, dataset_dir, output_dir, **options)


def run_compare(dataset_dir: Path, output_dir: Path, settings: dict[str, Any], **options: Any) -> None:
    """`slicewise compare`."""
    _check_training(dataset_dir, settings)

    from slicewise.commands.compare import compare

    compare(dataset_dir, output_dir, settings=settings, began=time_limit_start(), **options)


def run_import(
    template: str, checkpoint: Path, output_dir: Path, labels: str | None, plan: dict[str, Any], overwrite: bool
) -> None:
    """`slicewise import`."""
    from slicewise.commands.importing import import_checkpoint

    import_checkpoint(template, checkpoint, output_dir, as_list(labels), plan, overwrite)


def run_export(model: str, output_dir: Path, trust_config: bool) -> None:
    """`slicewise export`."""
    from slicewise.store.bundle import Bundle
    from slicewise_data.core.files import write_json

    bundle = Bundle.find(model, trust_config).trained()
    if edits := bundle.edits("inference"):
        raise UsageError(f"an export cannot carry the edit of '{edits[0]}' in {bundle.config_file('inference')}")
    bundle.check_trusted("inference")

    from slicewise.commands.export import export

    with bundle.in_use():
        export(bundle, output_dir)
    if bundle.config_file("inference").is_file():
        # So that the export follows the plain options that were set in it.
        config = {key: value for key, value in bundle.config("inference").items() if key != "network_def"}
        write_json(Bundle(output_dir).config_file("inference"), config)


def run_label(
    models: list[str], studies: str, output_dir: Path, labels: str | None, port: int, store: bool, trust_config: bool
) -> None:
    """`slicewise label`."""
    from slicewise.store.bundle import Bundle

    for name in models:
        for config in ("inference", "train"):
            Bundle.find(name, trust_config).check_trusted(config)

    from slicewise.label.server import serve

    serve(models, studies, output_dir, as_list(labels), port, store, trust_config=trust_config)


def _check_training(dataset_dir: Path, settings: dict[str, Any], template: str | None = None) -> None:
    """Refuse the commonest slips before the seconds that importing torch takes, and fit the process for training."""
    from slicewise.store.bundle import Bundle
    from slicewise.system.allocator import keep_freed_memory
    from slicewise.training.settings import Settings

    Settings.parse(settings, "setting")
    if template:
        Bundle.find(template)
    if not dataset_dir.exists():
        raise UsageError(f"the data set {dataset_dir} does not exist")
    keep_freed_memory()
