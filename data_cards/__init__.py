"""What a preference dataset is: its records, and how it is read, written and described.

The public names are listed in ``__init__.pyi``, and load on first use so that commands start quickly.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
