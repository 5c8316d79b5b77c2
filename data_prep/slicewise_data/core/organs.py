"""The organs that we know by name: as AAPM TG-263, planning systems and TotalSegmentator spell them."""

from typing import NamedTuple


class Organ(NamedTuple):
    """An organ. Its spellings are separated by commas; their words may come in any order, and `gland` is optional."""

    meaning: str
    # SNOMED CT, where DICOM's own tables have the code.
    code: str | None
    spellings: str = ""
    is_paired: bool = False


def _paired(meaning: str, code: str | None, spellings: str = "") -> Organ:
    return Organ(meaning, code, spellings, is_paired=True)


# Only names for the very same thing are listed: the canal is not the cord, nor the orbit the eye.
ORGANS = (
    Organ("Body", None, "external, body outline, body contour, external contour, outer contour, patient, outline"),
    # Head and neck
    Organ("Brain", "12738006", "whole brain"),
    Organ("Brainstem", "119238007", "brain stem, bstem"),
    Organ("Cerebellum", "113305005"),
    _paired("Temporal lobe", "78277001", "temp lobe"),
    _paired("Hippocampus", "5366008", "hippo"),
    Organ("Hypothalamus", None, "hypothalmus"),
    Organ("Pituitary", "56329008", "hypophysis"),
    Organ("Optic chiasm", "244453006", "chiasm, chiasma, optic chiasma, opt chiasm"),
    _paired("Optic nerve", "18234004", "optic nrv, opt nerve, opt nrv, optic n"),
    _paired("Eye", "81745001", "eyeball, globe, eye globe"),
    _paired("Lens", "78076003", "eye lens"),
    _paired("Retina", "5665001"),
    _paired("Lacrimal gland", "13561001"),
    _paired("Cochlea", None, "cochlear"),
    _paired("Inner ear", None, "internal ear"),
    _paired("Middle ear", None, "mid ear"),
    _paired("Parotid gland", "45289007"),
    _paired("Submandibular gland", "54019009", "submand, smg"),
    _paired("Sublingual gland", None, "subling"),
    Organ("Mandible", "91609006", "bone mandible, mandibula"),
    _paired("Temporomandibular joint", None, "tm joint, tmj"),
    Organ("Hyoid", "21387005", "bone hyoid"),
    Organ("Oral cavity", "74262004", "oral cav"),
    Organ("Nasal cavity", None),
    Organ("Lip", "48477009", "lips"),
    Organ("Tongue", "21974007"),
    Organ("Soft palate", None),
    Organ("Hard palate", None),
    Organ("Pharynx", "54066008"),
    Organ("Pharyngeal constrictor", None, "musc constrict, constrictor, constrictors, pharyngeal constrictors, pcm"),
    Organ("Superior pharyngeal constrictor", None, "musc constrict s, superior constrictor, pcm sup, pcm superior"),
    Organ("Middle pharyngeal constrictor", None, "musc constrict m, middle constrictor, pcm mid, pcm middle"),
    Organ("Inferior pharyngeal constrictor", None, "musc constrict i, inferior constrictor, pcm inf, pcm inferior"),
    Organ("Larynx", "4596009"),
    Organ("Supraglottis", "119255006", "larynx sg, supraglottic larynx"),
    Organ("Glottis", "1307006", "glottic larynx"),
    Organ("Thyroid", "69748006"),
    _paired("Carotid artery", "69105007", "a carotid, carotid"),
    _paired("Brachial plexus", "36582005", "brachial plex, brach plexus, brach plex"),
    Organ("Spinal cord", "2748008", "cord, sp cord, myelon"),
    Organ("Spinal canal", "61853006"),
    # Thorax
    _paired("Lung", "39607008"),
    _paired("Upper lobe of lung", None, "lung upper lobe"),
    _paired("Middle lobe of lung", None, "lung middle lobe"),
    _paired("Lower lobe of lung", None, "lung lower lobe"),
    Organ("Trachea", "44567001"),
    Organ("Carina", "28700002"),
    _paired("Main bronchus", None, "mainstem bronchus"),
    Organ("Proximal bronchial tree", None, "airway prox, prox bronch tree, pbt"),
    Organ("Esophagus", "32849002"),
    Organ("Heart", "80891009"),
    Organ("Pericardium", "76848001"),
    _paired("Atrium", None, "heart atrium"),
    Organ("Anterior descending artery", None, "a lad, lad, lad artery"),
    Organ("Aorta", "15825003", "a aorta"),
    Organ("Pulmonary artery", "81040000", "a pulmonary"),
    Organ("Superior vena cava", "48345005", "v venacava s, svc"),
    Organ("Great vessels", None, "great ves"),
    _paired("Breast", "76752008"),
    _paired("Chest wall", "78904004"),
    Organ("Sternum", "56873002"),
    _paired("Clavicle", "51299004", "clavicula"),
    _paired("Scapula", "79601000"),
    _paired("Humerus", "85050009"),
    _paired("Humeral head", None, "humerus head, head of humerus"),
    # Abdomen
    Organ("Liver", "10200004"),
    Organ("Gallbladder", "28231008", "gall bladder"),
    Organ("Spleen", "78961009"),
    Organ("Pancreas", "15776009"),
    Organ("Stomach", "69695003"),
    Organ("Duodenum", "38848004"),
    Organ("Small intestine", "30315005", "small bowel, sm bowel"),
    Organ("Large intestine", None, "large bowel, lg bowel"),
    Organ("Colon", "71854001"),
    Organ("Bowel bag", None, "spc bowel, bowel space"),
    _paired("Kidney", "64033007"),
    _paired("Adrenal gland", "23451007", "suprarenal"),
    _paired("Ureter", "87953007"),
    Organ("Inferior vena cava", "64131007", "v venacava i, ivc, postcava"),
    Organ("Portal vein", "32764006", "v portal"),
    Organ("Portal and splenic vein", None, "portal splenic vein, portal vein and splenic vein"),
    # Pelvis
    Organ("Bladder", "89837001", "urinary bladder"),
    Organ("Urethra", "13648007"),
    Organ("Sigmoid colon", "60184004", "sigmoid"),
    Organ("Rectum", "34402009"),
    Organ("Anal canal", None),
    Organ("Anus", "53505006"),
    Organ("Prostate", "41216001"),
    _paired("Seminal vesicle", "64739004", "seminal vesicles, seminal ves, sem ves, sem vesicles"),
    Organ("Penile bulb", None, "bulb of penis"),
    _paired("Testis", "40689003", "testicle"),
    Organ("Uterus", "35039007"),
    Organ("Cervix", "71252005", "cervix uteri"),
    Organ("Vagina", "76784001"),
    _paired("Ovary", "15497006"),
    Organ("Cauda equina", None, "cauda"),
    Organ("Sacrum", "54735007"),
    _paired("Femur", "71341001"),
    _paired("Femoral head", "2812003", "femur head, fem head, head of femur"),
)

# Names that are not an organ's words and a side, with what they stand for.
SHORT_FORMS = {
    "lunglul": "left lung upper lobe",
    "lunglll": "left lung lower lobe",
    "lungrul": "right lung upper lobe",
    "lungrml": "right lung middle lobe",
    "lungrll": "right lung lower lobe",
    "hippocampi": "both hippocampus",
    "ovaries": "both ovary",
    "testes": "both testis",
    "lenses": "both lens",
}
