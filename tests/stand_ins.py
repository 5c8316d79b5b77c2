"""Stand-ins for what is slow and is not under test."""

from slicewise.inference.mask import Mask
from slicewise.inference.model import Model


def replace_network(monkeypatch):
    """A model whose liver is whatever is brighter than water. Everything around the network is real."""

    def finish(model, _, volume):
        return Mask((volume.voxels[0] > 0).astype("uint8"), volume.affine, model.labels, header=volume.header)

    monkeypatch.setattr(Model, "load", lambda model: model)
    monkeypatch.setattr(Model, "predict", lambda *_: None)
    monkeypatch.setattr(Model, "finish", finish)
