"""In place of `horovod.tensorflow.keras`. It is another name for `meshkit.compat.horovod.keras`."""

import sys

from meshkit.compat.horovod import keras

sys.modules[__name__], sys.modules[f"{__name__}.callbacks"] = keras, keras.callbacks
