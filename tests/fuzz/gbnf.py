"""A GBNF grammar is refused with a reason, or can be followed."""

import random
from contextlib import suppress

import numpy as np

from layaway.shared.errors import InvalidArgument
from layaway.worker.chat.detokenizer import Detokenizer
from layaway.worker.grammar.compiler import GrammarCompiler
from layaway.worker.grammar.gbnf import gbnf_as_lark
from tests.support.vocabulary import ToyVocabulary

COMPILER = GrammarCompiler(Detokenizer(ToyVocabulary(), set()))
GRAMMARS = (
    'root ::= "yes" | "no" | ""',
    'root ::= [a-z]+ "x" [^\\n\\]\\-]* . # A comment.\n',
    'root ::= ("a"{2} | b{1,3} | "\\x41\\u00e9\\U0001F600"{2,})?\nb ::= [\\t0-9é-ü]',
    'root ::= term (("+" | "-") term)*\nterm ::= [0-9]+ | "(" root ")"',
    'root ::= "[" (item ("," ws item)*)? "]"\nitem ::= root | "\\"" [^"]* "\\""\nws ::= " "?',
    'root ::= word root? "a"\r\nword ::= (\n  [a-c]+ |\n  left-side\n)\nleft-side ::= word "b"',
)


def seeds():
    for grammar in GRAMMARS:
        follow(grammar)
        yield grammar.encode()


def check(data):
    with suppress(InvalidArgument):
        follow(data.decode(errors="ignore"))


def follow(grammar):
    guide, chance = COMPILER.start("gbnf", {"main": gbnf_as_lark(grammar)}), random.Random(0)
    for _ in range(12):
        if guide.complete:
            return
        guide.guess()
        guide.consume(int(chance.choice(np.flatnonzero(guide.mask()))))
