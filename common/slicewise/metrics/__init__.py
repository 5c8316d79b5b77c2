"""How well a mask agrees with a label."""
