"""The general English that `clauses` relies on: function words, negation cues and framing, but no object names.

`tokenize` cuts a text into words and set phrases and gives each its role. Every pattern spans a bounded number of
words, so that it takes linear time.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    """What a word or set phrase does in a sentence."""

    WORD = auto()  # content, including whatever only looks like a negation
    ADJECTIVE = auto()
    VERB = auto()
    PRONOUN = auto()
    RELATIVE = auto()  # "which"
    FILLER = auto()  # adds nothing to what the image shows: "really"
    ARTICLE = auto()  # any determiner or number
    NO = auto()  # denies the things after it: "without"
    NOT = auto()  # denies a predicate, or its subject when the predicate is only framing
    ABSENT = auto()  # denies its object if it has one, and otherwise its subject: "missing"
    NOBODY = auto()  # denies people: "no one"
    EXCEPT = auto()  # "apart from"
    FREE = auto()  # "car-free"
    CANCELLED = auto()  # a set double negation: "no doubt"
    BE = auto()  # any auxiliary
    HAVE = auto()  # a verb whose object is in the image: "shows"
    SEEN = auto()  # says that its subject is in the image: "visible"
    IMAGE = auto()  # "in this photo"
    WITH = auto()
    OF = auto()
    PLACE = auto()  # any other preposition
    AND = auto()
    OR = auto()
    BUT = auto()  # any other conjunction
    COMMA = auto()
    STOP = auto()  # punctuation that ends a clause, or the end of a line


@dataclass
class Token:
    """A word or set phrase as written, and the space (if any) before it."""

    text: str
    role: Role
    space: str = " "

    @property
    def key(self) -> str:
        """The text in lower case and with plain apostrophes, for comparisons."""
        return self.text.lower().replace("’", "'")


def _any(choices: str) -> str:
    """A pattern for one of the whitespace-separated choices, in which "_" stands for a space."""
    return "(?:" + "|".join(choices.split()) + ")"


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace("_", " "), re.IGNORECASE)


def _inflected(verbs: str, *endings: str) -> str:
    """A pattern for the verbs with the given regular endings, allowing for "riding", "sitting" and "carries"."""
    forms = []
    for verb in verbs.split():
        stem = verb.removesuffix("e")
        if verb[-1] in "bgmnpt":  # the consonant may be doubled
            stem += verb[-1] + "?"
        for ending in endings:
            if ending == "":
                forms.append(verb)
            elif ending == "s":
                forms.append(re.sub("(?<=[^aeiou])y$", "ie", verb) + "e?s")
            else:
                forms.append(stem + ending)
    return _any(" ".join(forms))


QUOTED = r'(?<!\w)["“](?!\s)[^"“”]{1,300}["”]'  # after a number, the mark means inches
_W = r"[\w-]{1,30}"  # any one word
_PICTURE = _any("image picture photo(?:graph)? pic shot snapshot scene depiction composition visual tableau") + "s?"
_SETTING = _any("frame view setting scenario context one description mix surroundings environment results?")
_THIS = "(?:this|the|these|that|my|our)_(?:(?:particular|given|provided|current|entire|whole|captured|same)_)?"
_INSIDE = _any("in(?:side)? within from throughout across into on (?:a_)?part_of")
_THING = "(?:thing|object|item|element|subject)s?"
# The two halves of a name such as "no parking sign", which denies nothing.
_POSTED = _any("sign signage zone area symbol notice sticker signal poster") + "s?"
_BANNED = _any(r"\w{2,20}ing entry exit outlet u.?turns? (?:left_|right_)?turns? thru through vacancy")
_PLURAL = _any(r"people children men women (?!sports|news|christmas|degrees)\w+[^\Wisu]s")
_LACK = _any("absence lack omission exclusion")
_NOTED = _any("marked defined characteri[sz]ed distinguished notable") + "_(?:by|for)"
_SHOW = """show contain include feature depict display showcase capture portray present reveal offer highlight boast
    exhibit illustrate possess involve"""
_STRIKING = _any("""notable noticeable noteworthy conspicuous striking evident apparent obvious distinct complete total
    marked remarkable stark glaring clear prominent""")
# After a negation, these words are about the speaker and not about the image: "I don't remember".
_MUSING = _any("""remember recall know forget think believe mind care ask tell sure certain mistaken wrong idea clue
    memory matter wonder way(?!_to) luck expert bother(?:ed)? figure (?:get|got)_(?:a?round|over|enough) before""")
_SCENES = """beach park street road kitchen room garden field forest mountain hill lake river sea city sky sunset night
    winter summer portrait"""
# Nouns that often start a compound, as in "traffic light".
_OPENS_COMPOUND = """traffic street road stop fire power wind ice life teddy christmas palm cell tennis baseball sports
    soccer golf beach wine coffee tea water trash garbage hair paper plastic glass metal stone brick sun rain snow face
    seat license police school train gas pickup cruise sail cream peanut chocolate birthday party picket lens time tv"""

# The first pattern that matches wins, so idioms come before cues, and phrases before their first words.
_PHRASES = {
    Role.WORD: rf"""{QUOTED} (?<!\w)['‘][^'‘]{{1,80}}' no\.?_?\#?\d+ (?:[a-z]\.){{2,4}}
        (?:st|mr|mrs|dr|mt|vs)\. (?<=\w)-(?=_) no_{_BANNED}(?:_{_W}){{0,2}}?_{_POSTED} no_man's_land middle_of_no_?where
        (?:do_not|don'?t)_(?:walk|cross|touch|block|feed|litter|pass)(?=(?:_{_W})?_{_POSTED})
        do_not_(?:enter|disturb) (?:says?|saying|said|reads|stat(?:es|ing)):?_(?:no|do_not|don't|not|never)
        (?:no|not)_(?:more|less|fewer|{_W}er)_than not_(?:too_|very_|that_)?(?:far|long_(?:ago|after|before)) not_unlike
        whether_or_not or_not(?!_\w) if_not last_but_not_least never_ending (?:second|next)_to_none
        missing_(?:{_W}_)?(?:posters?|flyers?|fliers?|notices?|reports?) (?:hands|duty|toll|care|stress)-free
        like_no_other (?:can'?t|cannot)_(?:help|wait|stop) not_(?:quite|yet|fully|all|as|much|many) missing_(?:you|me)
        (?<=a_)missing
        (?:mostly|almost|nearly|half|partly|partially)_(?:missing|absent|removed|nothing|out_of|no(?:ne|body)?)
        (?:no|not|never|without|\w+n'?t|cannot)_(?:(?:\w+ly|quite|even|too|so|an?|100%)_)?{_MUSING}
        \w+n'?t_(?:i|we|be_\w+er) memory_is_?n[o']?t""",
    Role.CANCELLED: """(?:no|without(?:_a|_any)?)_(?:doubt|question|denying|mistaking)(?:_that)?
        no_(?:shortage|scarcity|lack|absence)_of (?:can't|cannot|can_not|won't)_(?:miss|deny) never_fails?_to""",
    Role.FILLER: rf"""(?:is|are|does|do)n'?t_(?:just|only|merely) not_(?:only|just|merely|simply) not_to_mention
        (?:nothing|none)_(?:else_)?(?:but|except(?:_for)?|other_than|more_than) ,_(?:however|though),(?=_(?:is|are|do))
        (?:any_|an?_|the_)?(?:{_STRIKING}_)?(?:presence|inclusion|existence)_of at_all whatsoever
        of_any_(?:kind|sort|type) any_(?:kind|sort|type|form)s?_of as_well(?!_as) a_single
        even(?=_an?_|_one_) also both either too(?!_\w) anywhere anymore please still(?!_life|_water) any(?!_longer)
        notably simply quite entirely else (?:true|the_case)(?=_that) mostly pls thanks
        worth_(?:noting|mentioning) note(?=_that) as_(?:for|to)(?=_an?_|_the_) leaving(?=_only|_just)""",
    Role.NOBODY: "no[-_]?one(?!_of) nobody not_a_(?:single_)?soul",
    Role.ABSENT: """nowhere(?:_near)? out_of_(?:the_)?(?:sight|view|frame|picture|shot) left_out non-?existent
        (?:conspicuous|notable)_(?:by|for|in)_(?:its|their)_absence absent missing lacking(?:_in(?!_th))? omitted
        excluded unseen removed(?!_\\w)""",
    Role.NO: rf"""no(?:_more|_such)?(?!_longer) with_?out(?!_of\b) w/o(?:ut)? (?:zero|minus)(?=_(?:the|an?|{_PLURAL})\b)
        neither(?:_of_(?:them|which|whom))? nor (?<!comic_)sans(?!_serif) none(?:_of(?:_them|_which|_whom)?)?
        nothing(?:_resembling|_like)? (?:free|devoid|empty|void)_(?:of|from)
        (?:{_NOTED}_)?(?:(?:the|an?|its)_)?(?:{_STRIKING}_)?{_LACK}_of
        lacks? lacked {_inflected("exclude omit", "", "s", "ing")} avoid (?:leaves?|filter)_out
        instead_of rather_than the_same_(?:cannot|can't)_be_said_(?:for|of|about)
        (?:any|every)(?:thing|one|where)_but unaccompanied_by""",
    Role.NOT: """not never cannot no_longer
        (?:is|are|was|were|do|does|did|has|have|had|could|would|should|must|ca|ai)n'?t won't by_no_means
        far_from(?=_(?:absent|missing|lacking)) fail(?:s|ed|ing)?_to (?:false|untrue)(?=_that)""",
    Role.EXCEPT: f"""except(?:ing|_for)? with_the_(?:{_W}_)?exception_of other_than (?:apart|aside)_from besides""",
    Role.FREE: rf"{_W}-free",
    Role.IMAGE: rf"""{_INSIDE}_{_THIS}(?:{_PICTURE}|{_SETTING}(?!_of)) {_THIS}{_PICTURE}(?!_frame) this_{_SETTING}
        in_a_(?:scene|setting)(?=_with|_that|_devoid|_free|_lacking) the_(?:frame|setting|view)(?!_of)
        in_(?:sight|view|frame|shot|evidence|attendance)(?!_of) on_(?:display|show)
        (?:among|one_of)_the_(?:{_W}_)?{_THING}
        (?:the_|an?_|one_)(?:main_|only_|key_|{_STRIKING}_)?{_THING}(?=_(?:is|that|you|not|missing|absent))""",
    Role.SEEN: rf"""visible present(?!_an?y?_) seen found shown pictured observed spotted detected discernible evident
        observable noticeable apparent {_inflected(_SHOW, "ed")} accompan(?:ies|ying)(?=_(?:it|them|him|her)\b)
        detectable represented available allowed wanted needed here there exists? appear(?:s|ing)?(?!_to) shows?_up
        (?:makes?|making)_an_appearance make_it(?=_in) (?:takes?|taking)_cent(?:er|re)_stage (?:stands?|standing)_out
        (?:the_)?(?:main_|central_)?(?:focus|focal_point|subject)(?=_of_th|_is|_here|[,.]|$)
        (?:overhead|around|nearby)(?!_\w) {_STRIKING}(?=[.,]|$|_in_th|_here)(?<!clear)""",
    Role.HAVE: rf"""{_inflected(_SHOW, "", "s", "ing")} has have had having got sees? find spot notice observe detect
        want need (?:looking|searching|look|search)_for give(?=_me)
        (?:focus(?:es|ed|ing)?|cent(?:er|re)(?:s|ed|ing))_(?:instead_|\w+ly_)?(?:on|around) consist(?:s|ing)?_of
        (?<='d_)like (?<=would_)like make_sure""",
    Role.BE: r"""is are was were am be been being do does did will would could should must may might remains?
        can(?=_(?:be|not|you|we|i|one|see|find|spot|observe|also|\w+ly)\b) (?:appears?|seems?|happens?)_to seems?
        to(?=_(?:be|see|have|show|include)\b) (?<=\w)'(?:s|re|m|ll|ve|d)""",
    Role.PRONOUN: "it they them he she i we you me us him what something anything one(?=_(?:can|will|would|is)) theres",
    Role.RELATIVE: "that which who where when whose in_which",
    Role.WITH: "(?:along_|together_)?with w/ accompanied_by",
    Role.OF: "of",
    Role.PLACE: """in_front_of next_to close_to on_top_of in on at by near under over above below behind beside between
        inside outside into onto from to for through across along alongside around against among amid during down up
        beneath underneath atop within towards? past beyond than as(?!_(?:there|it|no|well)\\b)""",
    Role.AND: "and(?!/) as_well_as plus &",
    Role.OR: "or and/or",
    Role.BUT: """but yet while whilst whereas (?:even_)?though although however despite in_spite_of instead rather only
        just because since so(?!_many) as(?=_(?:there|it|no)\\b) (?:never|none)theless meanwhile (?:in|by)_contrast
        on_the_other_hand""",
    Role.ARTICLE: r"""an? the this these those some several many lots plenty one another his her its their my your
        \d{1,9} two three four five six seven eight nine ten""",
}
_ROLES = list(_PHRASES)  # in the order of `_TOKEN`'s groups
_GROUPS = [_any(choices) for choices in _PHRASES.values()]
_TOKEN = _compile(
    "(?:" + "|".join(f"({group})" for group in _GROUPS) + r")(?!\w|-\w)|\w+(?:(?:[-']|\.(?=\d))\w+)*|--|\S"
)
_PUNCTUATION = dict.fromkeys([*".!?;:()[]—–…|\n", "--"], Role.STOP) | {",": Role.COMMA, "/": Role.OR, "-": Role.STOP}

_ADJECTIVE = re.compile(
    _any(r"""red orange yellow green blue purple pink brown black white gr[ae]y silver gold(?:en)? tan beige dark light
    bright pale big small large little tiny huge tall short long wide narrow thin thick old young new modern hot cold
    warm wet dry clean dirty fluffy furry shiny rusty sunny cloudy snowy rainy sandy grassy busy quiet calm empty open
    soft cute happy cozy fresh ripe wooden round clear bare blank other \w{3,}(?:[^e]ed|ful|ous|less)""")
)
_ACTIONS = """sit stand lie lay walk run ride hold wear carry eat drink play sleep rest look watch wait fly swim jump
    drive hang lean graze smile talk read work use pull push throw catch hit chase climb cross cover perch pose surf
    cook cut float grow stretch fill occupy move travel stroll roam gather lounge nap bark shine fall go make take"""
_VERB = re.compile(_inflected(_ACTIONS, "s", "ing") + "|lying|sat|stood|rode|parked|seated|placed|dressed|filled")
_BEFORE_VERB = {Role.WORD, Role.BE, Role.NOT, Role.NOBODY, Role.RELATIVE, Role.SEEN, Role.PRONOUN, Role.FILLER}
_NO_OBJECT = {Role.PLACE, Role.WITH, Role.STOP, Role.COMMA, Role.AND}
_ALSO_NOUN = re.compile("(?:present|display|feature|exhibit|show|spot|highlight)s?")
_ADVERB = re.compile(r"\w+(?:[ai]bly|ingly|ously|ally|edly|[ae]ntly|tely|ctly|dly|gely|ainly|arly|rkly|ively)")

TRACE = _compile("(?:sign|trace|hint|indication|glimpse|instance|depiction)s?|evidence|presence|sight|mention")
# Words that leave no doubt that something is to be excluded.
FIRM_DENIAL = _compile(r"(?:no|without|neither|nor|want|contain|avoid|exclud\w+|(?:should|must)(?:n'?t)?)$")
_SCENE = _compile(_any(_SCENES) + r"(?:e?s)?|\d{4}")
PLURAL = _compile(_PLURAL)
NEEDLESS = _compile(_any("show bake cook knead churn sew iron tie pull slip spill drill stick"))
# Spellings that Portuguese lacks.
SPELLING = _compile(r"[bcdfghkptvwxy]s?$|n$|[bcdgkpt]les?$|[gst]h|[kw]|ee|oo|ea|([bdfglmnptz])\1")
_COMPOUND = _compile(_any(_OPENS_COMPOUND) + r"|\w{3,}ing")
TRANSITIVE = _compile(_inflected("wear hold carry ride eat use drink", "ing"))
PICTURE = _compile(f"(?:an?_|some_)?{_PICTURE}")
IMPLIES_SPEAKER = frozenset(["can't", "cant", "cannot", "couldn't", "haven't", "didn't"])  # "(I) can't find ..."
QUANTIFIERS = frozenset(["all", "any", "every", "anything", "everything", "everyone", "anyone"])
PLURAL_VERBS = frozenset(["are", "were", "aren't", "arent", "weren't", "werent", "do", "don't", "dont", "remain"])
CONTENT = frozenset({Role.WORD, Role.ADJECTIVE, Role.VERB})


def tokenize(text: str) -> list[Token]:
    """Cut a text into tokens, of which the last is always a stop."""
    text = "\n".join(" ".join(line.split()) for line in text.strip().splitlines())
    tokens = []
    for match in _TOKEN.finditer(text.replace("’", "'")):
        before = text[match.start() - 1 : match.start()]
        if before == "\n":
            tokens.append(Token("", Role.STOP))
        role = _ROLES[match.lastindex - 1] if match.lastindex else _PUNCTUATION.get(match[0], Role.WORD)
        tokens.append(Token(text[match.start() : match.end()], role, " " if before == " " else ""))
    tokens.append(Token("", Role.STOP))
    for i, token in enumerate(tokens[:-1]):
        token.role = _in_context(tokens[i - 1], token, tokens[i + 1])
    return tokens


def ends_keyword(cue: Token, noun: Token, after: Token) -> bool:
    """Whether `after` is a new keyword, as in "dog no leash park", and not the rest of "no traffic lights"."""
    may_be_compound = _COMPOUND.fullmatch(noun.key) or PLURAL.fullmatch(after.key)
    ends = (cue.key == "no" and not may_be_compound) or PLURAL.fullmatch(noun.key) or _SCENE.fullmatch(after.key)
    return bool(ends) and noun.role is Role.WORD and after.role in CONTENT


def _in_context(before: Token, token: Token, after: Token) -> Role:
    """Settle the role of a word that has several: "a present", "a no entry road", "black and white"."""
    role = token.role
    key = token.key
    after_article = before.key in ("a", "an", "the")
    if role is Role.WORD:
        after_noun = before.role is Role.WORD
        cue_follows = after.role in (Role.NO, Role.NOT, Role.ABSENT, Role.SEEN, Role.HAVE)
        if _ADVERB.fullmatch(key) and after.role is not Role.WORD and (before.role not in CONTENT or cue_follows):
            return Role.FILLER
        if after_noun and after.role is Role.IMAGE and re.match("th(e|is) ", after.key) and key.endswith(("s", "ing")):
            return Role.SEEN  # "a cat graces the scene"
        if before.role is Role.IMAGE and before.key.startswith("th") and key[-1] == "s" and after.role is Role.ARTICLE:
            return Role.HAVE  # "the frame holds a teapot"
        if _ADJECTIVE.fullmatch(key) and not (after_noun and key.endswith("ed") and after.role is not Role.WORD):
            return Role.ADJECTIVE
        if before.role in _BEFORE_VERB or (before.key == "on" and after.role in (Role.PLACE, Role.ARTICLE)):
            if _VERB.fullmatch(key) and not (key.endswith("s") and after.role in (Role.OR, Role.BE, Role.IMAGE)):
                return Role.VERB
            if after_noun and (after.role is Role.ARTICLE or _ADJECTIVE.fullmatch(key)):
                return Role.VERB
    elif key == ":" and before.role in (Role.NO, Role.NOT, Role.ABSENT, Role.SEEN, Role.HAVE, Role.IMAGE):
        return Role.BE  # "not pictured: a dog"
    elif role is Role.NO and key == "no" and (after_article or after.role in _NO_OBJECT):
        return Role.WORD
    elif role in (Role.HAVE, Role.SEEN) and " " not in key:
        ends_compound = role is Role.HAVE and before.role in CONTENT and after.role in (Role.STOP, Role.AND, Role.PLACE)
        if after_article or (_ALSO_NOUN.fullmatch(key) and (ends_compound or before.key in ("no", "without"))):
            return role if role is Role.SEEN and after.role is Role.WORD else Role.WORD
    elif role in (Role.AND, Role.COMMA) and before.role is Role.ADJECTIVE and _ADJECTIVE.fullmatch(after.key):
        return Role.ADJECTIVE
    return role
