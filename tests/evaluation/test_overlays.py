import cv2
import numpy as np

from slicewise.reports.overlays import outlined, three_planes
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.volume import Volume

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def test_outlines_that_run_together_both_show():
    layers = np.zeros((2, 40, 40), np.uint8)
    layers[0, 5:35, 5:35], layers[1, 5:35, 5:20] = 1, 2
    picture = outlined(np.zeros((40, 40, 3), np.uint8), layers, {1: RED, 2: GREEN}.get)
    assert set(map(tuple, picture[5:35, 5].tolist())) == {RED, GREEN}
    assert picture[20, 28].tolist() == [0, 0, 0] and picture[20, 12].tolist() == [0, 76, 0]


def test_a_body_outline_tints_nothing_and_the_users_colour_is_drawn():
    labels = np.zeros((24, 24, 24), np.uint8)
    labels[2:22, 2:22, 2:22], labels[9:15, 9:15, 9:15] = 1, 2
    traits = {1: Traits(colour=RED), 2: Traits(colour=BLUE)}
    structures = Structures(labels, np.eye(4), {1: "BODY", 2: "organ"}, traits=traits)
    jpeg = three_planes(Volume(np.zeros(labels.shape), np.eye(4)), structures)
    picture = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert picture[55, 55].max() < 10 and np.abs(picture[120, 122] - np.array([0, 0, 76])).max() < 10
