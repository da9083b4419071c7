"""Split an English query or caption into what it affirms and what it denies, by rules.

A *cue* is a word that negates. Its scope is the things after it ("without cars or buses") or its subject ("a chair is
missing"). Whatever is in no cue's scope is affirmed, and so is whatever is in doubt. *Framing* is the words that only
say that something is in the image, such as "there is" and "in this photo".

-word and -"two words" always deny. Text in "quotes" never does.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from hyplib.text import english
from hyplib.text.english import CONTENT, Role, Token, tokenize

Phrase = list[Token]

_CUES = {Role.NO, Role.NOT, Role.ABSENT, Role.NOBODY, Role.FREE, Role.EXCEPT, Role.CANCELLED}
_FRAMING = {Role.BE, Role.HAVE, Role.SEEN, Role.IMAGE, Role.FILLER, Role.PRONOUN}
_SEPARATORS = {Role.COMMA, Role.AND, Role.OR}
_NOUN_PHRASE = {Role.WORD, Role.ADJECTIVE, Role.ARTICLE, Role.OF}
_PREDICATES = {Role.VERB, Role.BE, Role.HAVE}
# Words that say nothing at the start or the end of a phrase.
_GLUE = _FRAMING | _SEPARATORS | {Role.RELATIVE, Role.WITH, Role.OF, Role.PLACE, Role.BUT, Role.STOP, Role.CANCELLED}
# Captures the text of -"two words" or -word. Plain quotes match too, uncaptured, so that a minus in them is skipped.
_MINUS = re.compile(rf"{english.QUOTED}|(?<![^\s,(])[-‐-—−]({english.QUOTED}|[^\W\d][\w'’-]*)")
# In a longer text, "not" and "missing" mostly describe a part or a manner, so only a firm denial such as "no" counts.
DESCRIPTION_WORDS = 50


@dataclass(frozen=True)
class Reading:
    """A parsed query: the phrases that an image should show, and the phrases that it should not."""

    affirmed: tuple[str, ...]
    denied: tuple[str, ...]
    negated: bool  # also true for a double negation, which denies nothing

    def __str__(self) -> str:
        sides = (("with", self.affirmed), ("without", self.denied))
        return " | ".join(f"{name}: {'; '.join(phrases)}" for name, phrases in sides if phrases)


def read_query(text: str) -> Reading:
    """Read the negations in a text. One that has none comes back untouched, as the only affirmed phrase."""
    minus_terms = [term.strip('"“” ') for term in _MINUS.findall(text)]
    remainder = _MINUS.sub(lambda match: "" if match.lastindex else match[0], text)
    parser = _Parser(tokenize(remainder))
    parser.parse()
    phrases = _render(_split(parser.affirmed, {Role.STOP}))
    affirmed = tuple(phrase for phrase in phrases if not english.PICTURE.fullmatch(phrase))
    denied = tuple(dict.fromkeys([*_render(parser.denied), *filter(None, minus_terms)]))
    if denied or (parser.negated and affirmed):
        return Reading(affirmed, denied, negated=True)
    return Reading((text,), (), negated=False)


def unread_negations(reading: Reading) -> list[str]:
    """The negation words that were left in the affirmed phrases, so that the user can be warned."""
    affirmed = _MINUS.sub("", " ".join(reading.affirmed)).lower()
    words = dict.fromkeys(re.findall(r"[\w'’-]+", affirmed))
    return [word for word in words if word.endswith("less") or tokenize(f"{word} thing")[0].role in _CUES]


def concepts(phrase: str) -> tuple[str, ...]:
    """Strip the framing from an un-negated phrase and split it if it is a plain list of things."""
    if not phrase:
        return ()
    parts = []
    for sentence in _split(tokenize(phrase), {Role.STOP}):
        items = [_unframed(item) for item in _split(sentence, _SEPARATORS | {Role.BUT})]
        is_plain_list = all(token.role in _NOUN_PHRASE for item in items for token in item)
        parts += items if is_plain_list else [sentence]
    return _render(parts) or (phrase,)


class _Parser:
    """One pass over the tokens, which sorts them into `affirmed` and `denied`."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.affirmed: Phrase = []  # with a stop between any two phrases that must not be joined
        self.denied: list[Phrase] = []
        self.negated = False  # set by the negations that deny nothing
        self.clause: Phrase = []  # the tokens since the last stop or cue, which "... is missing" could still deny
        self.has_denied = False  # in the current sentence

        # Properties of the whole text.
        self.is_keywords = not any(token.role in (Role.BE, Role.WITH) or token.key in ("a", "an") for token in tokens)
        self.has_lower_case = any(token.role is Role.WORD and token.text.islower() for token in tokens)
        self.is_description = sum(len(token.text.split()) for token in tokens if token.space) > DESCRIPTION_WORDS
        self.word_counts = Counter(token.key for token in tokens if token.role is Role.WORD)

    def parse(self) -> None:
        i = 0
        while i < len(self.tokens):
            token = self.tokens[i]
            if token.role in _CUES and not self._in_doubt(i):
                i = self._apply_cue(i)
                continue
            self.clause.append(token)
            if token.role is Role.STOP:
                self._affirm_clause(end_phrase=False)
                self.has_denied = False
            i += 1

    def _role(self, i: int) -> Role:
        return self.tokens[i].role if i < len(self.tokens) else Role.STOP

    def _skip(self, i: int, roles: Collection[Role]) -> int:
        """The first index from `i` on whose token has none of the roles."""
        while self._role(i) in roles:
            i += 1
        return i

    def _in_doubt(self, i: int) -> bool:
        """Whether the cue at `i` may say nothing about the image, and so is treated as an ordinary word."""
        return self._is_other_no(i) or self._is_in_title(i) or self._is_aside(i) or self._is_about_speaker(i)

    def _is_other_no(self, i: int) -> bool:
        """Whether "no" may open a name, as in "no show socks", or be Portuguese, as in "cachorro no parque"."""
        if self.tokens[i].key != "no" or english.PLURAL.fullmatch(self.tokens[i + 1].key):
            return False
        opens_name = english.NEEDLESS.fullmatch(self.tokens[i + 1].key) and self._role(i + 2) in CONTENT
        nearby = self.tokens[max(0, i - 2) : i + 4]
        words = [token for token in nearby if len(token.key) > 1 and token.key not in ("no", "as", "do")]
        is_english = any(word.role is not Role.WORD or english.SPELLING.search(word.key) for word in words)
        return bool(opens_name) or (len(words) > 1 and not is_english)

    def _opens_clause(self, i: int) -> bool:
        return i == 0 or not self.tokens[i - 1].text[:1].isalnum()

    def _is_in_title(self, i: int) -> bool:
        """Whether the cue's capital letter marks it as part of a name or a title."""
        if not (self.has_lower_case and self.tokens[i].text.istitle()):
            return False
        if not self._opens_clause(i):
            return True
        # At the start of a clause any word has a capital, so the next word decides.
        next_word = self.tokens[self._skip(i + 1, {Role.ARTICLE})]
        after = self.tokens[i + 1 : i + 5]
        has_framing = any(token.role in (Role.BE, Role.SEEN, Role.IMAGE) and token.key != "'s" for token in after)
        return next_word.text.istitle() and not has_framing

    def _is_aside(self, i: int) -> bool:
        """Whether the cue is a passing remark in a long description."""
        if not self.is_description:
            return False
        nearby = self.tokens[max(0, i - 1) : i + 4]
        is_firm = self._role(i) is Role.NOBODY or any(english.FIRM_DENIAL.match(token.key) for token in nearby)
        # In "the top has no windows" and "no other people", the thing is in the image all the same.
        next_key = self.tokens[i + 1].key
        return not is_firm or next_key == "other" or self.word_counts[next_key] > 1

    def _is_about_speaker(self, i: int) -> bool:
        """Whether the cue is about the speaker, as in "I can't find my dog", and is no wish such as "I don't want"."""
        cue = self.tokens[i]
        if cue.role is not Role.NOT:
            return False
        before = self.tokens[max(0, i - 3) : i]
        after = self.tokens[i + 1 : i + 5]
        names_speaker = any(token.key in ("i", "im", "ive", "we") for token in before)
        implies_speaker = self._opens_clause(i) and cue.key in english.IMPLIES_SPEAKER
        verbs = {token.key for token in after[:3] if token.role in (Role.HAVE, Role.SEEN)}
        is_wish = verbs - {"find", "seen", "have", "got"} or any(token.key == "any" for token in after)
        return (names_speaker or implies_speaker) and not is_wish

    def _affirm_clause(self, *, end_phrase: bool) -> None:
        """Move the open clause to `affirmed`. With `end_phrase`, trim its end and keep later words from joining it."""
        if end_phrase:
            _pop_while(self.clause, _GLUE | {Role.ARTICLE})
            self.clause.append(Token("", Role.STOP))
        self.affirmed += self.clause
        self.clause = []

    def _apply_cue(self, i: int) -> int:
        """Act on the cue at `i` and return the index at which to continue."""
        cue = self.tokens[i]
        start = self._skip(i + 1, _FRAMING)  # where the cue's scope starts
        if self.tokens[start].key == "that":  # "it is not true that there is ..."
            start = self._skip(start + 1, _FRAMING)
            inner_cue = self._skip(self._skip(start, _NOUN_PHRASE), _FRAMING)
            if cue.role is Role.NOT and inner_cue > start and self._role(inner_cue) in (Role.NOT, Role.ABSENT):
                self.tokens[inner_cue].role = Role.SEEN  # "... that the dog is absent"
                self.negated = True
                return start
        skipped = {token.role for token in self.tokens[i + 1 : start]}

        if cue.role is Role.FREE:
            self.denied.append([Token(cue.text[: -len("-free")], Role.WORD)])
            return i + 2 if self._role(i + 1) is Role.COMMA and self._role(i + 2) is Role.FREE else i + 1
        if cue.role is Role.CANCELLED:
            self.negated = True
            self._affirm_clause(end_phrase=True)
            return i + 1
        if cue.role is Role.EXCEPT and not self._except_denies(cue):
            self._affirm_clause(end_phrase=True)
            return i + 1
        if cue.role is Role.NOT and self._role(start) in (Role.NO, Role.ABSENT):  # a double negation
            second_cue = self.tokens[start].key
            is_colloquial = second_cue == "no" and Role.HAVE in skipped and Role.FILLER not in skipped
            if is_colloquial or second_cue in ("neither", "nor"):
                return start  # "I don't want no cars" denies once
            self.negated = True
            self._affirm_clause(end_phrase=True)
            return start + 1

        self.has_denied = True
        if cue.role is Role.NOBODY:
            self.tokens[i] = Token("people", Role.WORD)
            return self._deny_following(cue, i)
        is_modifier = self._role(i + 1) in CONTENT and not english.TRANSITIVE.fullmatch(self.tokens[i + 1].key)
        if cue.key == "not" and self._role(i - 1) is Role.STOP and is_modifier and self._role(i + 2) is Role.WORD:
            self.denied.append([self.tokens[i + 1]])  # "not red bus" still wants a bus
            return i + 2
        negates_predicate = cue.role is Role.NOT and self._role(start) is not Role.WITH
        if negates_predicate or cue.role is Role.ABSENT or cue.key == "none":
            has_object = self._role(start) in _NOUN_PHRASE - {Role.OF} or self._role(start) is Role.VERB
            mentions_image = bool(skipped & {Role.SEEN, Role.IMAGE})
            about_presence = cue.role is Role.ABSENT or mentions_image
            is_inverted = self._role(start - 1) is Role.BE or self.tokens[start - 1].key == "there"
            # "missing its chairs" and "missing from the photo is a chair", unlike "not seen eating"
            takes_object = has_object and (is_inverted or not mentions_image)
            if cue.role is Role.ABSENT and is_inverted and self._role(i - 1) is Role.WORD:
                takes_object = False  # "a pizza with a slice missing is sitting there"
            if not takes_object and (about_presence or self._role(start) is not Role.PLACE):
                self._deny_subject(cue)
                return start
            if is_inverted and cue.role is Role.ABSENT:
                self._affirm_clause(end_phrase=True)
        return self._deny_following(cue, start)

    def _except_denies(self, cue: Token) -> bool:
        """Tell "any pet except a cat" from "no pets except a cat" and "the room is quiet except for a cat"."""
        roles = [token.role for token in self.clause if token.role is not Role.COMMA]
        follows_things = roles[-1:] == [Role.WORD] and Role.BE not in roles
        may_add = cue.key.startswith(("apart", "aside", "besides"))
        has_quantifier = any(token.key in english.QUANTIFIERS for token in self.clause)
        return not self.has_denied and (has_quantifier or (follows_things and not may_add))

    def _deny_subject(self, cue: Token) -> None:
        """Deny the last subject in the open clause: "a man cooks, and a pot and a pan are missing"."""
        clause = self.clause
        if clause and clause[-1].key in ("something", "anything"):
            return  # "looking at something out of view" names nothing to deny
        auxiliaries = {cue.key}
        has_finite_verb = cue.role is Role.NOT and cue.key != "not"
        while clause and clause[-1].role in _FRAMING | {Role.RELATIVE, Role.COMMA, Role.BUT, Role.WITH}:
            token = clause.pop()
            has_finite_verb |= token.role is Role.BE and token.key != "being"
            auxiliaries.add(token.key)
        boundaries = _SEPARATORS | {Role.BUT, Role.RELATIVE, Role.HAVE}
        if not has_finite_verb or auxiliaries & {"that", "which"}:  # then the subject is only the nearest noun
            boundaries |= {Role.WITH, Role.PLACE, Role.VERB, Role.BE}

        # Walk backwards over a list of subjects.
        subjects = [_pop_until(clause, boundaries)]
        is_singular = bool(auxiliaries & {"is", "isn't"})
        is_plural = bool(auxiliaries & english.PLURAL_VERBS)
        in_list = False
        while clause and clause[-1].role in _SEPARATORS:
            separator = clause.pop()
            in_list |= separator.role is Role.OR or (separator.role is Role.AND and not is_singular)
            item = _pop_until(clause, boundaries)
            is_object = bool(clause) and clause[-1].role is Role.HAVE
            is_noun_phrase = all(token.role in _NOUN_PHRASE | {Role.FILLER} for token in item)
            is_earlier_clause = separator.role is Role.COMMA and len(subjects) == 1 and item and not is_plural
            if not in_list or is_object or not is_noun_phrase or is_earlier_clause:
                clause += [*item, separator]
                break
            subjects.append(item)
        self.denied += reversed(subjects)
        self._affirm_clause(end_phrase=True)

    def _deny_following(self, cue: Token, start: int) -> int:
        """Deny the things listed from `start` on and return where they end."""
        _pop_while(self.clause, _FRAMING | {Role.RELATIVE, Role.WITH})
        is_attached = bool(self.clause) and self.clause[-1].role in CONTENT  # "a man without a hat"
        can_open_subject = cue.role is Role.NOBODY or cue.key in ("no", "not", "neither", "nor", "none")
        is_subject = can_open_subject and not is_attached
        items, end = self._read_list(start, is_subject)

        after = self._skip(end, _FRAMING)
        if self._role(after) is Role.ABSENT and after > end and is_subject:  # "no chair is missing"
            self.negated = True
            self._affirm_clause(end_phrase=True)
            for item in items:
                self.affirmed += [*item, Token("", Role.STOP)]
            return after + 1
        has_predicate = self._role(after) in ({Role.VERB, Role.WITH} if after == end else CONTENT)
        if is_subject and has_predicate and self._role(after - 1) is not Role.PRONOUN:
            end = self._skip(after + 1, _NOUN_PHRASE)  # "nobody is wearing a hat" does not affirm the hat
            if self.tokens[end].key in ("it", "them"):
                end += 1
            items[-1] += self.tokens[after:end]
        self.denied += items
        self.negated |= cue.key == "nothing"  # a real negation, though it names no thing

        if self._role(end) is Role.PLACE and self._role(end + 1) not in _NOUN_PHRASE:  # "with no shirt on"
            end += 2 if self._role(end + 1) is Role.PRONOUN else 1
        # The sentence about "a man" goes on after "without a hat", but "on the table" would describe the denied thing.
        resumes = self._role(end) in _PREDICATES or (
            self._role(end) is Role.PLACE and self.tokens[end + 1].key in ("a", "an")
        )
        self._affirm_clause(end_phrase=not (is_attached and resumes))
        return end

    def _read_item(self, start: int) -> tuple[Phrase, int]:
        """The one thing or action at `start`, and the index after it."""
        start = self._skip(start, {Role.FILLER, Role.SEEN})
        end = self._skip(start, {Role.VERB, Role.PLACE, Role.WITH})
        end = self._skip(end, {Role.FILLER})
        for i in range(end, end + 3):  # "(the slightest) trace of"
            if self._role(i) not in _NOUN_PHRASE:
                break
            if english.TRACE.fullmatch(self.tokens[i].key) and self._role(i + 1) is Role.OF:
                start = self._skip(i + 2, {Role.FILLER})
                end = start
                break
        while self._role(end) in _NOUN_PHRASE:
            noun = self.tokens[end]
            end += 1
            if self.is_keywords and english.ends_keyword(self.tokens[start - 1], noun, self.tokens[end]):
                break
            if noun.key.endswith("ed") and end == start + 1 and self._role(end) in (Role.PLACE, Role.WITH):
                end += 1  # "not covered in snow"
        return self.tokens[start:end], end

    def _read_list(self, start: int, is_subject: bool) -> tuple[list[Phrase], int]:
        """The items that a cue denies, and the index after them.

        An item after a comma or "and" counts only if it continues the same list.
        """
        first, end = self._read_item(start)
        items = [first]
        confirmed = 1  # how many of `items` are known to be in the list. They stop at `end`, and `i` looks ahead
        i = end
        while first and self._role(i) in _SEPARATORS:
            item_start = self._skip(i, _SEPARATORS)
            separators = {token.role for token in self.tokens[i:item_start]}
            item, i = self._read_item(item_start)
            if not item:
                if self._role(item_start) is Role.NO and self.tokens[item_start].key == "nor":
                    confirmed = len(items)
                    end = item_start
                break
            if Role.OR not in separators:
                new_clause = self._role(i) in _PREDICATES and not (is_subject and self._role(i) is Role.BE)
                new_clause |= item[0].role in (Role.VERB, Role.PLACE, Role.WITH)
                new_clause |= separators == {Role.COMMA, Role.AND} and len(items) == 1
                if new_clause or (item[0].role is Role.ARTICLE and first[0].role is not Role.ARTICLE):
                    break
            items.append(item)
            if separators != {Role.COMMA} or (len(items) > 2 and self._role(i) is Role.STOP):
                confirmed = len(items)
                end = i
                if Role.OR not in separators or self._role(i) is not Role.OR:
                    break
        return _share_noun(items[:confirmed]), end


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
        introduces = following in (Role.OF, Role.HAVE, Role.WITH, Role.RELATIVE)
        if opening and introduces and english.PICTURE.fullmatch(token.key):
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
    texts = []
    for phrase in phrases:
        text = "".join(token.space + token.text for token in _unframed(phrase)).strip()
        if any(map(str.isalnum, text)):
            texts.append(text)
    return tuple(dict.fromkeys(texts))
