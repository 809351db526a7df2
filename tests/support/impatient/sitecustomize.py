"""With this folder on PYTHONPATH, a model with `preload: idle` returns after a moment."""

from swapper.runtime import preloading

preloading.FREE_FOR, preloading.INTERVAL = 0.2, 0.05
