"""Cases that do not belong with the rest: of another kind, in other units, or copies."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from slicewise_data.core.errors import SlicewiseError, describe
from slicewise_data.core.threads import map_with_progress
from slicewise_data.core.volume import SUV
from slicewise_data.datasets.case import Case, Problem
from slicewise_data.datasets.fingerprint import Fingerprint, StructurePrint, scan_digest

_KINDS = {"patient": "a scan with an orientation", "array": "a volume without an orientation", "picture": "a 2D image"}
# Protocols differ by less than this in voxel size and in the span of their values; units differ by ten or more.
_MOST_RATIO = 7
# Contrast agent moves an organ's values by less, and the usual offset of stored CT values is 1000 or 1024.
_MOST_SHIFT_HU = 700
# Shares of a structure's usual length.
_TINY_SHARE, _SHORT_SHARE, _STEADY_SHARE = 0.25, 0.55, 0.7
# The area of an end, as a share of the structure's largest slice.
_BLUNT_END = 0.8


def odd_cases(prints: Mapping[str, Fingerprint], modalities: Sequence[str] | None) -> list[Problem]:
    """Cases that differ from the majority in a way that one model cannot bridge."""
    if not prints:
        return []
    traits: list[Callable[[Fingerprint], str | None]] = [
        lambda print_: _KINDS[print_.space],
        # Grey pictures among colour ones are repeated to three channels.
        lambda print_: None if print_.space == "picture" else f"an image of {print_.channels} channel(s)",
        lambda print_: print_.modality,
    ]
    problems = []
    for trait in traits:
        found = {case: value for case, print_ in prints.items() if (value := trait(print_))}
        for usual, _ in Counter(found.values()).most_common(1):
            problems += [
                Problem(case, f"it is {value}, but most are {usual}") for case, value in found.items() if value != usual
            ]
    problems += _other_spacings({case: print_ for case, print_ in prints.items() if print_.space == "patient"})
    in_suv = {case: SUV in print_.units for case, print_ in prints.items()}
    if _most(list(in_suv.values())):
        cause = "it is not in SUV, as most PET scans are; restore its weight, dose and times, or leave it out"
        problems += [Problem(case, cause) for case, is_in_suv in in_suv.items() if not is_in_suv]
    is_declared = modalities and modalities[0].upper() == "CT"
    if is_declared or _most([print_.looks_like_ct or print_.modality == "CT" for print_ in prints.values()]):
        problems += _other_intensities({case: print_ for case, print_ in prints.items() if print_.space != "picture"})
    return problems


def short_structures(prints: Mapping[str, Fingerprint], labels: Mapping[int, str]) -> list[str]:
    """A sentence for each structure that is far shorter in a case than in the others, as an unfinished one is."""
    sentences = []
    for value, name in labels.items():
        lengths = {
            case: length
            for case, print_ in prints.items()
            if value in print_.structures and (length := print_.structures[value].length)
        }
        short = []
        for case in lengths:
            others = [own for other, own in lengths.items() if other != case]
            low, usual = np.percentile(others, [25, 50]) if len(others) > 1 else (0, 0)
            # Lesions come in all sizes, so only a structure whose length is steady can be too short.
            if low > _STEADY_SHARE * usual and _looks_unfinished(prints[case].structures[value], usual):
                short.append(f"{case} ({lengths[case]:.0f} mm)")
        if short:
            median = np.median(list(lengths.values()))
            sentences.append(
                f"{name} is usually {median:.0f} mm long, but far shorter in {', '.join(short)}. "
                "If it is unfinished there, complete it: what lies beyond its ends counts as background."
            )
    return sentences


def _looks_unfinished(structure: StructurePrint, usual_length: float) -> bool:
    """An organ that is merely small tapers at both ends. One that was left unfinished stops at a wide slice."""
    longest = (structure.length or 0) + structure.slack
    share = _SHORT_SHARE if structure.bluntness >= _BLUNT_END else _TINY_SHARE
    return longest < share * usual_length and not structure.is_cut


def copies(cases: Sequence[Case], prints: Mapping[str, Fingerprint]) -> list[Problem]:
    """Scans that occur as two patients, so that one could validate what the other taught."""
    firsts: dict[str, Case] = {}
    problems = []
    for case in cases:
        digest = prints[case.name].digest if case.name in prints else None
        if digest and firsts.setdefault(digest, case).patient != case.patient:
            cure = "remove one, or give both the same patient in a table"
            problems.append(Problem(case.name, f"it is a duplicate of the scan {firsts[digest].name}; {cure}"))
    return problems


def leaked_test_cases(test_cases: Sequence[Case], prints: Mapping[str, Fingerprint]) -> list[Problem]:
    """Test cases whose scan is trained on or tested twice, and those that cannot be read."""

    def digest_of(case: Case) -> str | Problem | None:
        try:
            return scan_digest(case.read(None)[0])
        except (SlicewiseError, OSError) as error:
            return Problem(case.name, f"this test case cannot be scored: {describe(error)}")

    # A case without files could not be paired, which the layout has reported.
    test_cases = [case for case in test_cases if case.files]
    trained = {print_.digest: case for case, print_ in prints.items()}
    tested: dict[str, Case] = {}
    problems = []
    for case, found in zip(test_cases, map_with_progress(digest_of, test_cases, "Checking test cases"), strict=True):
        if isinstance(found, Problem):
            problems.append(found)
        elif found and found in trained:
            cause = f"this test case is a duplicate of the training scan {trained[found]}; remove one"
            problems.append(Problem(case.name, cause))
        elif found and tested.setdefault(found, case).patient != case.patient:
            cause = f"this test case is a duplicate of the test scan {tested[found].name}; remove one"
            problems.append(Problem(case.name, cause))
    return problems


def _other_spacings(prints: Mapping[str, Fingerprint]) -> list[Problem]:
    finest = {case: float(print_.spacing.min()) for case, print_ in prints.items()}
    # Where the cases are evenly divided, the voxels nearer to a millimetre are the likelier.
    middles = [middle(finest.values() or [1.0]) for middle in (statistics.median_low, statistics.median_high)]
    usual = min(middles, key=lambda step: abs(np.log(step)))
    return [
        Problem(case, f"its spacing is {step:.3g} mm, but that of most is near {usual:.3g} mm; is it in other units?")
        for case, step in finest.items()
        if max(step / usual, usual / step) > _MOST_RATIO
    ]


def _other_intensities(prints: Mapping[str, Fingerprint]) -> list[Problem]:
    """For CT only: the scale of MR means nothing, and each scan is normalised by itself."""
    if not prints:
        return []
    levels: dict[str, dict[int, float]] = {case: {} for case in prints}
    by_value = defaultdict(list)
    for case, print_ in prints.items():
        for value, structure in print_.structures.items():
            levels[case][value] = float(structure.intensities[0, 1:3].mean())
            by_value[value].append(levels[case][value])
    usual = {value: statistics.median_low(found) for value, found in by_value.items()}
    usual_span = statistics.median_high(print_.highest - print_.lowest for print_ in prints.values())
    have_air = _most([print_.looks_like_ct for print_ in prints.values()])
    are_positive = _most([print_.lowest >= 0 for print_ in prints.values()])
    problems = []
    for case, print_ in prints.items():
        shifts = [level - usual[value] for value, level in levels[case].items()]
        if have_air and print_.lowest >= 0:
            cause = "it has no negative value, so it is not in Hounsfield units as the other cases are"
        elif are_positive and print_.looks_like_ct:
            cause = "it is in Hounsfield units, but most cases have no negative value and are not"
        elif not print_.looks_like_ct and _MOST_RATIO * (print_.highest - print_.lowest) < usual_span:
            span = f"{print_.lowest:.3g} to {print_.highest:.3g}"
            cause = f"its values run only from {span}, so it is not in Hounsfield units as the other cases are"
        # One structure may well be bone in one patient and air in another, as a lesion is.
        elif len(shifts) > 1 and min(map(abs, shifts)) > _MOST_SHIFT_HU:
            cause = f"its structures are {np.median(shifts):+.0f} off the other cases'; is it in Hounsfield units?"
        else:
            continue
        problems.append(Problem(case, cause))
    return problems


def _most(answers: Sequence[bool]) -> bool:
    return sum(answers) > len(answers) / 2
