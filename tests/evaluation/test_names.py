import itertools

import pytest
from hypothesis import given, strategies
from pydicom.sr.codedict import codes

from slicewise_data.core.anatomy import anatomy_of, type_of
from slicewise_data.core.names import match_names, structure_key
from slicewise_data.core.organs import ORGANS

# The spellings in a line are one structure, and no two lines are.
STRUCTURES = """
Parotid_L|Lt Parotid|L_PAROTID|left_parotid|ParotidL|LParotid|Parotid (Left)|parotid_gland_left|Parotid-L|Lt. parotid
Parotid_R|R Parotid|RT_PAROTID|RightParotid|parotid, right|PAROTIDR
Parotids|Parotid glands|both parotids
Parotid
L PAROTID PRV|Parotid_PRV_L|Parotid_L_PRV
Parotid_L-PTV|Lt Parotid - PTV
Parotid~_L
Cord|SpinalCord|spinal_cord|SPINALCORD|spinal-cord|Cord_Spinal
SpinalCanal|spinal canal
Cord +0.3cm|SpinalCord+3mm
Cord +0.5cm
Cord -0.3cm
prv cord|SpinalCord_PRV
SpinalCord_PRV05
_Cord
zCord
Brain
Brain Avoid
Brainstem|BrainStem|Brain Stem|brain-stem
Brain-Brainstem
Brainstem +0.3cm
Left_Cochlear|Cochlea_L|CochleaL
Right_Cochlear|Cochlea_R|CochleaR
Cochlear|cochlea
Glnd_Submand_L|submandibular_gland_left|Lt SMG|SubmandibularGland_L
OpticNrv_R|optic_nerve_right|Rt Optic Nerve
OpticChiasm|Chiasm
Cavity_Oral|Oral Cavity|OralCavity
Mouth Avoid
Bone_Mandible|mandible
Glnd_Thyroid|thyroid_gland|Thyroid
Musc_Constrict_S|superior_pharyngeal_constrictor
Musc_Constrict_I
BrachialPlex_L|Lt Brachial Plexus
Esophagus|Oesophagus
heart|HEART
heart-ptv|Heart - PTV
liver
liver-ptv
liver_tumour|Liver Tumor|liver-tumor
LUNGS|Total Lung|common lung|Lung_Total
REST_COMMON LUNG
lt lung|LUNG_L|Lung (Left)
rt lung|LUNG_R
Lung_LUL|lung_upper_lobe_left
Lung_LLL|lung_lower_lobe_left
Lung-GTV|Lung\N{EN DASH}GTV
Lung GTV|lung_gtv
Glnd_Adrenal_L|adrenal_gland_left|left_adrenal
V_Venacava_I|inferior_vena_cava|IVC
V_Venacava_S|superior_vena_cava
Bowel_Small|small_bowel|SmallBowel
Bag_Bowel|BowelBag
Bowel
Bladder|urinary_bladder
Gallbladder|gall-bladder
Femur_Head_L|FemoralHead_L|Lt Fem Head|LT_FEMORAL_HEAD
Femur_L|femur_left
SeminalVes|Seminal Vesicles
BODY|External|patient
External -0.5cm
External 0.5cm
PTV_70|ptv70|PTV 70
PTV_70cf
SPTV 70
PTV_41.4
PTV414
PTV_41_4
PTV-03
PTV_03
PTV-Rectum
PTV Rectum
GTV-1|GTV1
GTV_n_CF
GTV_p_CF
vertebrae_L5|vertebrae L 5
vertebrae_left_5
Niere_L|Niere left
Niere_R
肝
脾
"""


def test_spellings_are_joined_and_nothing_else_is():
    keys = [{structure_key(name): name for name in line.split("|")} for line in STRUCTURES.strip().splitlines()]
    assert [found for found in keys if len(found) > 1] == []
    assert [(one, other) for one, other in itertools.combinations(keys, 2) if one.keys() == other.keys()] == []


def test_each_listed_spelling_means_its_own_organ_and_sides_never_meet():
    for organ in ORGANS:
        for spelling in filter(None, (organ.meaning, *organ.spellings.split(", "))):
            assert structure_key(spelling) == organ.meaning
            for left, right in (("{}_L", "{}_R"), ("Lt {}", "Rt {}"), ("l{}", "r{}"), ("{}left", "{}right")):
                assert len({structure_key(form.format(spelling)) for form in (left, right, "{}")}) == 3


@given(strategies.text("abLlRr -+_.,05()ß肝", max_size=12))
def test_any_text_is_a_name_that_matches_itself_and_not_its_other_side(text):
    assert match_names([text], {1: text}) == {text: 1}
    assert structure_key(f"{text} left") != structure_key(f"{text} right")


def test_the_closest_spelling_wins_and_a_tie_matches_nothing():
    assert match_names(["Cord", "spinal cord"], {4: "SpinalCord"}) == {"spinal cord": 4}
    assert match_names(["Lt Parotid", "L_PAROTID"], {1: "Parotid_L"}) == {}
    assert match_names(["Myelon"], {1: "Cord", 2: "SpinalCord"}) == {}
    assert match_names(["leber"], {1: "liver"}, {1: ["Leber"]}) == {"leber": 1}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("EXTERNAL", ["BODY", "External", "External ROI_1", "patient", "Outer Contour"]),
        ("SUPPORT", ["CouchInterior", "CouchSurface", "Couch Rail 2", "Table", "Carbon Fiber"]),
        ("MARKER", ["Marker1", "Fiducials", "BB_L", "scar wire"]),
        (None, ["External -0.5cm", "vertebral body", "Ear_External_L", "inner table", "BODY-PTV", "tumour marker"]),
    ],
)
def test_a_name_tells_a_body_outline_a_couch_or_a_marker(kind, names):
    assert [type_of(name) for name in names] == [kind] * len(names)


def test_synonyms_get_their_organs_code():
    organ, side = anatomy_of("Glnd_Submand_L")
    assert (organ.code, side.code) == (codes.SCT.SubmandibularGland.value, codes.SCT.Left.value)
    assert anatomy_of("Cord") == anatomy_of("SpinalCord") is not None
    assert [anatomy_of(name) for name in ("Cord +0.3cm", "prv cord", "heart-ptv", "_Cord")] == [None] * 4
