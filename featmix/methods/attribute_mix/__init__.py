"""Attribute Mix (Li, Zhang, Xiong and Tian, 2020), and Attribute Mix+."""

from featmix.methods.attribute_mix.method import AttributeMix
from featmix.methods.attribute_mix.plus import AttributeMixPlus

__all__ = ["AttributeMix", "AttributeMixPlus"]
