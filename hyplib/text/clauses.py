"""Split an English query or caption into what it affirms and what it denies, by rules.

Each negation cue claims a scope: the things after it ("without cars or buses") or its subject ("a chair is missing").
What no cue claims is affirmed, and so is whatever is in doubt. -word and -"two words" always deny; "quotes" never do.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from hyplib.text import english
from hyplib.text.english import BARE, CONTENT, DEMAND, EVERY, PICTURE, PLURAL, TRACE, Role, Token, tokenize

Phrase = list[Token]

_CUES = {Role.NO, Role.NOT, Role.ABSENT, Role.NOBODY, Role.FREE, Role.EXCEPT, Role.CANCELLED}
_FRAMING = {Role.BE, Role.HAVE, Role.SEEN, Role.IMAGE, Role.FILLER, Role.PRONOUN}
_SEPARATORS = {Role.COMMA, Role.AND, Role.OR}
_NOUN_PHRASE = {Role.WORD, Role.ADJECTIVE, Role.ARTICLE, Role.OF}
_PREDICATES = {Role.VERB, Role.BE, Role.HAVE}
_GLUE = _FRAMING | _SEPARATORS | {Role.RELATIVE, Role.WITH, Role.OF, Role.PLACE, Role.BUT, Role.STOP, Role.CANCELLED}
_MINUS = re.compile(r"""["“][^"“”]{1,300}["”]|(?<![^\s,(])[-‐-—−](?:["“]([^"“”]{1,300})["”]|([^\W\d][\w'’-]*))""")
DESCRIPTION_WORDS = 50  # past this, "not" and "missing" mostly speak of a part or a manner, so only a plain "no" counts


@dataclass(frozen=True)
class Reading:
    """What a text says an image does and does not show."""

    affirmed: tuple[str, ...]
    denied: tuple[str, ...]
    negated: bool  # also true for a double negation, which denies nothing

    def __str__(self) -> str:
        sides = (("with", self.affirmed), ("without", self.denied))
        return " | ".join(f"{name}: {'; '.join(phrases)}" for name, phrases in sides if phrases)


def read_query(text: str) -> Reading:
    """Read the negations in a text. One that has none comes back untouched, as the only affirmed phrase."""
    exact = [word for match in _MINUS.findall(text) if (word := "".join(match).strip())]
    reader = _Reader(tokenize(_MINUS.sub(lambda match: "" if match.lastindex else match[0], text)))
    reader.read()
    affirmed = tuple(phrase for phrase in _render(_split(reader.kept, {Role.STOP})) if not PICTURE.fullmatch(phrase))
    denied = tuple(dict.fromkeys([*_render(reader.denied), *exact]))
    return Reading(affirmed, denied, True) if denied or (reader.negated and affirmed) else Reading((text,), (), False)


def unread_negations(reading: Reading) -> list[str]:
    """The words that can deny, and that were taken as part of what is affirmed."""
    words = dict.fromkeys(re.findall(r"[\w'’-]+", _MINUS.sub("", " ".join(reading.affirmed)).lower()))
    return [word for word in words if word.endswith("less") or tokenize(f"{word} thing")[0].role in _CUES]


def concepts(phrase: str) -> tuple[str, ...]:
    """Strip the framing from an un-negated phrase and split it if it is a plain list of things."""
    found = []
    for sentence in _split(tokenize(phrase), {Role.STOP}):
        items = [_unframed(item) for item in _split(sentence, _SEPARATORS | {Role.BUT})]
        plain = all(token.role in _NOUN_PHRASE for item in items for token in item)
        found += items if plain else [sentence]
    return _render(found) or ((phrase,) if phrase else ())


class _Reader:
    """One pass over the tokens, which sorts them into `kept` and `denied`."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.kept: Phrase = []  # with a stop wherever two stretches must not be joined
        self.denied: list[Phrase] = []
        self.negated = False  # set by the negations that deny nothing
        self.clause: Phrase = []  # read since the last stop or cue, so still open to "... is missing"
        self.excluding = False  # whether the sentence so far has denied something or called a place bare
        self.universal = False  # whether it has said "all" or "any"
        self.keywords = not any(token.role in (Role.BE, Role.WITH) or token.key in ("a", "an") for token in tokens)
        self.cased = any(token.role is Role.WORD and token.text.islower() for token in tokens)
        self.description = sum(len(token.text.split()) for token in tokens if token.space) > DESCRIPTION_WORDS
        self.uses = Counter(token.key for token in tokens if token.role is Role.WORD)

    def read(self) -> None:
        i = 0
        while i < len(self.tokens):
            token = self.tokens[i]
            if token.role in _CUES and not self._in_doubt(i):
                i = self._cue(i)
                continue
            self.clause.append(token)
            self.excluding |= token.key in BARE and self._role(i + 1) not in CONTENT
            self.universal |= token.key in EVERY
            if token.role is Role.STOP:
                self._keep(cut=False)
                self.excluding = self.universal = False
            i += 1

    def _role(self, i: int) -> Role:
        return self.tokens[i].role if i < len(self.tokens) else Role.STOP

    def _skip(self, i: int, roles: Collection[Role]) -> int:
        while self._role(i) in roles:
            i += 1
        return i

    def _in_doubt(self, i: int) -> bool:
        """Whether the cue is in a name or a title, is said of the searcher, or is an aside in a long description."""
        cue, before, after = self.tokens[i], self.tokens[max(0, i - 3) : i], self.tokens[i + 1 : i + 5]
        verbs = {token.key for token in after[:3] if token.role in (Role.HAVE, Role.SEEN)}
        framed = any(token.role in (Role.BE, Role.SEEN, Role.IMAGE) and token.key != "'s" for token in after)
        opens = not (before and before[-1].text[:1].isalnum())
        named = self.tokens[self._skip(i + 1, {Role.ARTICLE})].text.istitle() and not framed
        speaker = {token.key for token in before} & {"i", "im", "ive", "we"} or (opens and cue.key in english.UNSAID)
        wishes = verbs - {"find", "seen", "have", "got"} or any(token.key == "any" for token in after)
        titled = cue.text.istitle() and self.cased and (named or not opens)
        sure = cue.role is Role.NOBODY or any(DEMAND.match(token.key) for token in (*before[-1:], cue, *after[:3]))
        # In "the top has no windows" and "no other people", the thing is there all the same.
        aside = self.description and (not sure or after[0].key == "other" or self.uses[after[0].key] > 1)
        return bool(titled or aside or (speaker and cue.role is Role.NOT and not wishes))

    def _keep(self, *, cut: bool) -> None:
        if cut:
            _pop_while(self.clause, _GLUE | {Role.ARTICLE})
        self.kept += [*self.clause, Token("", Role.STOP)] if cut else self.clause
        self.clause = []

    def _cue(self, i: int) -> int:
        """Act on the cue at `i` and return where to read on."""
        cue = self.tokens[i]
        start = self._skip(i + 1, _FRAMING)
        if self.tokens[start].key == "that":  # "it is not true that there is ..."
            start = self._skip(start + 1, _FRAMING)
            inner = self._skip(self._skip(start, _NOUN_PHRASE), _FRAMING)
            if cue.role is Role.NOT and inner > start and self._role(inner) in (Role.NOT, Role.ABSENT):
                self.tokens[inner].role = Role.SEEN  # "... that the dog is absent"
                self.negated = True
                return start
        between = {token.role for token in self.tokens[i + 1 : start]}

        if cue.role is Role.FREE:
            self.denied.append([Token(cue.text[: -len("-free")], Role.WORD)])
            return i + 2 if self._role(i + 1) is Role.COMMA and self._role(i + 2) is Role.FREE else i + 1
        if cue.role is Role.CANCELLED:
            self.negated = True
            self._keep(cut=True)
            return i + 1
        if cue.role is Role.EXCEPT and not self._excludes(cue):
            self._keep(cut=True)
            return i + 1
        if cue.role is Role.NOT and self._role(start) in (Role.NO, Role.ABSENT):
            if self.tokens[start].key in ("neither", "nor") or (
                self.tokens[start].key == "no" and Role.HAVE in between and Role.FILLER not in between
            ):
                return start  # "I don't want no cars" denies once
            self.negated = True
            self._keep(cut=True)
            return start + 1

        self.excluding = True
        if cue.role is Role.NOBODY:
            self.tokens[i] = Token("people", Role.WORD)
            return self._deny_following(cue, i)
        modifies = self._role(i + 1) in CONTENT and not english.TRANSITIVE.fullmatch(self.tokens[i + 1].key)
        if cue.key == "not" and self._role(i - 1) is Role.STOP and modifies and self._role(i + 2) is Role.WORD:
            self.denied.append([self.tokens[i + 1]])  # "not red bus" still wants a bus
            return i + 2
        if (
            (cue.role is Role.NOT and self._role(start) is not Role.WITH)
            or cue.role is Role.ABSENT
            or cue.key == "none"
        ):
            has_object = self._role(start) in _NOUN_PHRASE - {Role.OF} or self._role(start) is Role.VERB
            about_presence = cue.role is Role.ABSENT or between & {Role.SEEN, Role.IMAGE}
            inverted = self._role(start - 1) is Role.BE or self.tokens[start - 1].key == "there"
            # "missing its chairs" and "missing from the photo is a chair", unlike "not seen eating"
            takes_object = has_object and (inverted or not between & {Role.SEEN, Role.IMAGE})
            if cue.role is Role.ABSENT and inverted and self._role(i - 1) is Role.WORD:
                takes_object = False  # "a pizza with a slice missing is sitting there"
            if not takes_object and (about_presence or self._role(start) is not Role.PLACE):
                self._deny_subject(cue)
                return start
            if inverted and cue.role is Role.ABSENT:
                self._keep(cut=True)
        return self._deny_following(cue, start)

    def _excludes(self, cue: Token) -> bool:
        """Tell "any pet except a cat" from "no pets except a cat" and "apart from a cat, there is a dog"."""
        if self.excluding or not (self.universal or any(token.role in CONTENT for token in self.clause)):
            return False
        return self.universal or not cue.key.startswith(("apart", "aside", "besides"))

    def _deny_subject(self, cue: Token) -> None:
        """Deny the last subject in the open clause: "a man cooks, and a pot and a pan are missing"."""
        clause, auxiliaries = self.clause, {cue.key}
        if clause and clause[-1].key in ("something", "anything"):
            return  # "looking at something out of view" names nothing to deny
        finite = cue.role is Role.NOT and cue.key != "not"
        while clause and clause[-1].role in _FRAMING | {Role.RELATIVE, Role.COMMA, Role.BUT, Role.WITH}:
            finite |= clause[-1].role is Role.BE and clause[-1].key != "being"
            auxiliaries.add(clause.pop().key)
        limits = _SEPARATORS | {Role.BUT, Role.RELATIVE, Role.HAVE}
        if not finite or auxiliaries & {"that", "which"}:  # then the subject is only the nearest noun
            limits |= {Role.WITH, Role.PLACE, Role.VERB, Role.BE}
        subjects, listed = [_pop_until(clause, limits)], False
        while clause and clause[-1].role in _SEPARATORS:
            listed |= clause[-1].role is Role.OR or (clause[-1].role is Role.AND and not auxiliaries & {"is", "isn't"})
            separator = clause.pop()
            item = _pop_until(clause, limits)
            governed = bool(clause) and clause[-1].role is Role.HAVE
            if not listed or governed or any(token.role not in _NOUN_PHRASE | {Role.FILLER} for token in item):
                clause += [*item, separator]
                break
            if separator.role is Role.COMMA and len(subjects) == 1 and item and not auxiliaries & PLURAL:
                clause += [*item, separator]
                break
            subjects.append(item)
        self.denied += reversed(subjects)
        self._keep(cut=True)

    def _deny_following(self, cue: Token, start: int) -> int:
        """Deny the things listed from `start` on and return where they end."""
        _pop_while(self.clause, _FRAMING | {Role.RELATIVE, Role.WITH})
        attached = bool(self.clause) and self.clause[-1].role in CONTENT  # "a man without a hat"
        leads = not attached and (cue.role is Role.NOBODY or cue.key in ("no", "not", "neither", "nor", "none"))
        items, end = self._list(start, leads)

        after = self._skip(end, _FRAMING)
        if self._role(after) is Role.ABSENT and after > end and leads:  # "no chair is missing"
            self.negated = True
            self._keep(cut=True)
            self.kept += [token for item in items for token in (*item, Token("", Role.STOP))]
            return after + 1
        described = self._role(after) in ({Role.VERB, Role.WITH} if after == end else CONTENT)
        if leads and described and self._role(after - 1) is not Role.PRONOUN:
            end = self._skip(after + 1, _NOUN_PHRASE)  # "nobody is wearing a hat" does not affirm the hat
            end += self.tokens[end].key in ("it", "them")
            items[-1] += self.tokens[after:end]
        self.denied += items
        self.negated |= cue.key == "nothing"  # a real negation, though it names no thing

        if self._role(end) is Role.PLACE and self._role(end + 1) not in _NOUN_PHRASE:  # "with no shirt on"
            end += 2 if self._role(end + 1) is Role.PRONOUN else 1
        # The sentence about "a man" goes on after "without a hat", but "on the table" would describe the denied thing.
        resumes = self._role(end) in _PREDICATES or (
            self._role(end) is Role.PLACE and self.tokens[end + 1].key in ("a", "an")
        )
        self._keep(cut=not (attached and resumes))
        return end

    def _item(self, i: int) -> tuple[Phrase, int]:
        """The one thing or action that starts at `i`, and where it ends."""
        i = self._skip(i, {Role.FILLER, Role.SEEN})
        end = self._skip(self._skip(i, {Role.VERB, Role.PLACE, Role.WITH}), {Role.FILLER})
        for skipped in range(3):  # "(the slightest) trace of"
            if self._role(end + skipped) not in _NOUN_PHRASE:
                break
            if TRACE.fullmatch(self.tokens[end + skipped].key) and self._role(end + skipped + 1) is Role.OF:
                i = end = self._skip(end + skipped + 2, {Role.FILLER})
                break
        while self._role(end) in _NOUN_PHRASE:
            noun, end = self.tokens[end], end + 1
            if self.keywords and english.ends_keyword(self.tokens[i - 1], noun, self.tokens[end]):
                break
            if noun.key.endswith("ed") and end == i + 1 and self._role(end) in (Role.PLACE, Role.WITH):
                end += 1  # "not covered in snow"
        return self.tokens[i:end], end

    def _list(self, start: int, leads: bool) -> tuple[list[Phrase], int]:
        """The items that a cue denies. Those after a comma or "and" count only if they carry on the same list."""
        first, end = self._item(start)
        items, count, i = [first], 1, end
        while first and self._role(i) in _SEPARATORS:
            following = self._skip(i, _SEPARATORS)
            joints = {token.role for token in self.tokens[i:following]}
            item, i = self._item(following)
            if not item:
                if self._role(following) is Role.NO and self.tokens[following].key == "nor":
                    count, end = len(items), following
                break
            if Role.OR not in joints:
                new_clause = self._role(i) in _PREDICATES and not (leads and self._role(i) is Role.BE)
                new_clause |= item[0].role in (Role.VERB, Role.PLACE, Role.WITH)
                new_clause |= joints == {Role.COMMA, Role.AND} and len(items) == 1
                if new_clause or (item[0].role is Role.ARTICLE and first[0].role is not Role.ARTICLE):
                    break
            items.append(item)
            if joints != {Role.COMMA} or (len(items) > 2 and self._role(i) is Role.STOP):
                count, end = len(items), i
                if Role.OR not in joints or self._role(i) is not Role.OR:
                    break
        return _share_noun(items[:count]), end


def _share_noun(items: list[Phrase]) -> list[Phrase]:
    """Turn "red or blue cars" into "red cars" and "blue cars"."""
    last = items[-1]
    if len(last) > 1 and last[-2].role is Role.ADJECTIVE and last[-1].role is Role.WORD:
        return [[*item, last[-1]] if item and item[-1].role is Role.ADJECTIVE else item for item in items]
    return items


def _pop_while(tokens: Phrase, roles: Collection[Role]) -> Phrase:
    """Remove and return the run of tokens at the end that have one of the roles."""
    popped = []
    while tokens and tokens[-1].role in roles:
        popped.append(tokens.pop())
    return popped[::-1]


def _pop_until(tokens: Phrase, roles: set[Role]) -> Phrase:
    return _pop_while(tokens, set(Role) - roles)


def _split(tokens: Phrase, roles: Collection[Role]) -> Iterator[Phrase]:
    cuts = [-1, *(i for i, token in enumerate(tokens) if token.role in roles), len(tokens)]
    return (tokens[start + 1 : end] for start, end in pairwise(cuts))


def _unframed(tokens: Phrase) -> Phrase:
    """Drop the framing around a phrase, and inside it where the rest still reads well."""
    phrase: Phrase = []
    for i, token in enumerate(tokens):
        following = tokens[i + 1].role if i + 1 < len(tokens) else Role.STOP
        opening = not phrase or (len(phrase) == 1 and phrase[0].role is Role.ARTICLE)
        if opening and PICTURE.fullmatch(token.key) and following in (Role.OF, Role.HAVE, Role.WITH, Role.RELATIVE):
            phrase.clear()  # "a photo of"
        elif not phrase and (token.role in _GLUE or (token.key in ("this", "these") and following in _FRAMING)):
            continue
        elif token.role in (Role.SEEN, Role.IMAGE):
            is_predicate = token.role is Role.SEEN or following in _SEPARATORS | {Role.BUT}
            _pop_while(phrase, {Role.BE, Role.FILLER} if is_predicate else {Role.OF})
        elif not (token.role is Role.BE and tokens[i - 1].key == "there"):
            phrase.append(token)
    while phrase and phrase[-1].role in _GLUE - {Role.PLACE}:
        if phrase[-1].role is Role.PRONOUN and phrase[-2].role in (Role.PLACE, Role.OF, Role.VERB):
            break  # "with a lock on it"
        phrase.pop()
    return phrase


def _render(phrases: Iterable[Phrase]) -> tuple[str, ...]:
    """The distinct texts of the phrases that say anything once their framing is gone."""
    texts = ("".join(token.space + token.text for token in _unframed(phrase)).strip() for phrase in phrases)
    return tuple(dict.fromkeys(text for text in texts if any(map(str.isalnum, text))))
