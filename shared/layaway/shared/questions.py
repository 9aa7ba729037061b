"""The two questions that routing asks Laya.

Their wording comes from the 1bit engine, which measured it on Laya's published weights. It is an
input of the model, so a change of one word is a change of behaviour.
"""

from types import MappingProxyType

DEVICE_QUESTION = "Which device should run this request?"

CLASS_QUESTION = "What kind of answer does this request need?"

CLASS_DESCRIPTIONS = MappingProxyType(
    {
        "code": "source code, a script, a fix to a program, or an explanation of code",
        "prose": "several paragraphs of explanation, writing, advice or a story",
        "short": "one word, one number or one sentence",
    }
)

# A request of this many characters or more gets this class with no model call.
LONG_DOC = "long_doc"
LONG_DOC_CHARACTERS = 1024

# The longest state that Score accepts, in characters.
MAX_STATE_CHARACTERS = 50_000

_BACKENDS = {
    "cpu": "the processor's cores",
    "cuda": "an NVIDIA GPU",
    "rocm": "an AMD GPU",
    "hip": "an AMD GPU",
    "sycl": "an Intel GPU",
    "metal": "an Apple GPU",
    "mtl": "an Apple GPU",
    "vulkan": "a GPU, through Vulkan",
}


def describe_device(spec: str) -> str:
    """One line for the device question about a device that is known by its name alone."""
    for prefix, description in _BACKENDS.items():
        if spec.lower().startswith(prefix):
            return description
    return "an accelerator"
