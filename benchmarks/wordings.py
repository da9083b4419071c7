"""Wordings that no recipe trains on. They were written before any model was trained, and chose no setting.

{a} is an affirmed thing with its article. {b} is a denied one with its article, and {noun} the same without.
"""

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
