"""Adapt, calibrate and stream on rendered eyes. `gazeadapt demo` does the same.

Each run replaces demo.png and demo.html in the current directory.
"""

from gazeadapt.commands import demo

demo("demo.png", overwrite=True)
