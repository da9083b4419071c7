"""Wordings for the questions of negation.py.

{a} is an affirmed thing with its article. {b} is a denied one with its article, and {noun} the same without.
"""

# No recipe trains on these. They were written before any model was trained, and chose no setting.
AFFIRMED = (
    "Look closely and you will find {a}.",
    "Whoever took this had {a} in front of the lens.",
    "Among other things, {a} made it into the snapshot.",
    "My eye goes straight to {a}.",
    "It's a shot that has {a} in it somewhere.",
    "Yes, that is {a} over there.",
    "The camera caught {a}.",
    "{a} turns up in this one.",
)
DENIED = (
    "Look as long as you like, you will not find {b}.",
    "Whoever took this had no {noun} in front of the lens.",
    "{b} never made it into the snapshot.",
    "I checked twice, and there isn't one {noun}.",
    "It's a shot that gets by without {b}.",
    "The camera caught no {noun} whatsoever.",
    # Training never uses these words of denial.
    "The snapshot is devoid of any {noun}.",
    "This one omits the {noun}.",
)
BOTH = (
    "Look closely and you will find {a}, though you will not find {b}.",
    "Whoever took this had {a} in front of the lens, and no {noun} at all.",
    "{b} never made it into the snapshot, whereas {a} did.",
    "I checked twice: there isn't one {noun}, only {a}.",
    "It's a shot of {a} that gets by without {b}.",
    "No {noun} whatsoever. The camera did catch {a}, however.",
    "Although devoid of any {noun}, the snapshot has {a} in it.",
    "This one keeps {a} and omits the {noun}.",
)

# Short paraphrases of the three forms that NegBench's paper gives, for choosing HANCLIP's settings.
PLAIN_AFFIRMED = (
    "This image includes {a}.",
    "This image contains {a}.",
    "This image shows {a}.",
    "There is {a} in this image.",
    "{a} appears in this image.",
    "{a} is visible in this image.",
)
PLAIN_DENIED = (
    "This image does not include {b}.",
    "This image contains no {noun}.",
    "This image does not show {b}.",
    "There is no {noun} in this image.",
    "No {noun} appears in this image.",
    "{b} is not visible in this image.",
)
PLAIN_BOTH = (
    "This image includes {a} but not {b}.",
    "This image contains {a}, but no {noun}.",
    "This image shows {a}, without {b}.",
    "There is {a} in this image, but there is no {noun}.",
    "{a} appears in this image, but no {noun} does.",
    "This image shows {a}, and {b} is not visible.",
)
