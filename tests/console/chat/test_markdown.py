"""The chat's Markdown, rendered in the console's own page."""

import json
import random

import pytest

RENDERER = """async () => {
    const { MarkdownView } = await import("./static/chat/markdown/view.js");
    window.MarkdownView = MarkdownView;
    window.render = (text, unfinished) => {
        const view = new MarkdownView();
        view.show(text, unfinished);
        return view.element;
    };
    const shown = ["start", "href", "class"];
    window.outline = (node) => {
        if (node instanceof Text) return node.data;
        if (node.matches("figure")) {
            const [language, code] = node.querySelectorAll("span, code");
            return `<code ${language.textContent}>${code.textContent}</>`;
        }
        const inside = [...node.childNodes].map(outline).join("");
        if (node.matches("div, thead, tbody, span")) return inside;
        const values = shown.map((it) => node.getAttribute(it)).filter((it) => it && it !== "left");
        return `<${[node.localName, ...values].join(" ")}>${inside}</>`;
    };
}"""

WHOLE = {
    "One\r\ntwo\r\n\r\nThree": "<p>One\ntwo</><p>Three</>",
    "# A\n### *B* ##\n#c": "<h3>A</><h5><em>B</></><p>#c</>",
    "a\n---\n* * *": "<p>a</><hr></><hr></>",
    "*a* **b** ***c***": "<p><em>a</> <strong>b</> <em><strong>c</></></>",
    "~~a~~ _b_": "<p><del>a</> <em>b</></>",
    "**a *b* c** *d **e***": "<p><strong>a <em>b</> c</> <em>d <strong>e</></></>",
    "***a** b*": "<p><em><strong>a</> b</></>",
    "**注意：**这是": "<p><strong>注意：</>这是</>",
    "a_b_c 2*3*4 2 ** 3 ~5 **open": "<p>a_b_c 2*3*4 2 ** 3 ~5 **open</>",
    r"\*a\* \(x\) \[y\] C:\dir": r"<p>*a* \(x\) \[y\] C:\dir</>",
    "`*a*` `` b`c `` `open": "<p><code>*a*</> <code>b`c</> `open</>",
    "<script>x</script> &lt;": "<p><script>x</script> &lt;</>",
    "```py\n\tif a:\n\n```\nb": "<code py>\tif a:\n</><p>b</>",
    "````md\n```\nx\n```\n````": "<code md>```\nx\n```</>",
    "~~~\nnever closed": "<code >never closed</>",
    "- a\n  - b\n\t\t- c\n- d": (
        "<ul><li><p>a</><ul><li><p>b</><ul><li><p>c</></></></></></><li><p>d</></></>"
    ),
    "3. a\n\n   b\n\n4) c\n  - d": (
        "<ol 3><li><p>a</><p>b</></><li><p>c</><ul><li><p>d</></></></></>"
    ),
    "1. a\n   ```\n   b\n\n     c\n   ```": "<ol 1><li><p>a</><code >b\n\n  c</></></>",
    "42.": "<p>42.</>",
    "> a\n> > b\n> - c": "<blockquote><p>a</><blockquote><p>b</></><ul><li><p>c</></></></>",
    "x\n| a | b |\n|:-:|--:|\n| `c\\|d` | e<br>f | g |": (
        "<p>x</><table><tr><th center>a</><th right>b</></>"
        "<tr><td center><code>c|d</></><td right>e\nf | g</></></>"
    ),
    "a | b\nc | d": "<p>a | b\nc | d</>",
    '[*a*](https://a.test/b_(c) "d")': "<p><a https://a.test/b_(c)><em>a</></></>",
    "(http://a.test/b). <http://c.test>": (
        "<p>(<a http://a.test/b>http://a.test/b</>). <a http://c.test/>http://c.test</></>"
    ),
    "[http://a.test](http://b.test)": "<p><a http://b.test/>http://a.test</></>",
    "![cat](https://a.test/c.png)": "<p><a https://a.test/c.png>Picture: cat</></>",
    "[a](javascript:b()) [c](data:d) [e](//f) [g](/h) i[0]": (
        "<p>[a](javascript:b()) [c](data:d) [e](//f) [g](/h) i[0]</>"
    ),
}
UNFINISHED = {
    "a **b": "<p>a <strong>b</></>",
    "a **b*": "<p>a <strong>b</></>",
    "a **": "<p>a </>",
    "a `b *c": "<p>a <code>b *c</></>",
    "[a](https://a.te": "<p>a</>",
    "a\n``": "<p>a</>",
    "```py\nb\n``": "<code py>b</>",
    "1. a\n2": "<ol 1><li><p>a</></></>",
    "| a | b |\n|--": "<table><tr><th>a</><th>b</></></>",
    "**a\n\nb": "<p>**a</><p>b</>",
}
PIECES = [
    *("*", "**", "***", "_", "~~", "`", "``", "\\", "[", "]", "![", "(", ")", "|", "<", ">", '"'),
    *(" ", " ", "  ", "\t", "\n", "\n", "\n\n", "\r\n", "\n- ", "\n  - ", "\n1. ", "\n> ", "\n# "),
    *("\n```", "\n```\n", "\n~~~\n", "\n---\n", "\n|-|-|\n", "\n| ", " | ", "-", "7", "😀", "\0"),
    *("](http://a.test)", "](javascript:x)", " https://a.test/", "<img src=x onerror=x>", "&lt;"),
]
TAGS = (
    "div p h3 h4 h5 h6 hr blockquote ul ol li em strong del code a span "
    "figure figcaption button pre table thead tbody tr th td"
)
ATTRIBUTES = "class href title target rel start tabindex type"


@pytest.fixture
def page(visit, server):
    page = visit(server)
    page.evaluate(RENDERER)
    return page


def test_examples(page):
    outline_each = "([texts, open]) => texts.map((text) => outline(render(text, open)))"
    for cases, unfinished in [(WHOLE, False), (UNFINISHED, True)]:
        outlines = page.evaluate(outline_each, [list(cases), unfinished])
        assert dict(zip(cases, outlines, strict=True)) == cases


def test_any_text_is_safe_keeps_its_words_and_reads_the_same_in_any_chunks(page):
    rng = random.Random(0)
    cases = []
    for _ in range(200):
        words = (f" w{number}w " for number in range(100))
        chunks = [next(words) if rng.random() < 0.3 else rng.choice(PIECES) for _ in range(40)]
        text = "".join(chunks)
        cuts = sorted(rng.sample(range(len(text)), 25))
        cases.append({"text": text, "prefixes": [text[:cut] for cut in cuts]})
    check = """([cases, tags, attributes]) => JSON.parse(cases).flatMap(({ text, prefixes }) => {
        const view = new MarkdownView();
        const faults = [];
        for (const [shown, unfinished] of [...prefixes.map((it) => [it, true]), [text, false]]) {
            view.show(shown, unfinished);
            const atOnce = render(shown, unfinished);
            if (!view.element.isEqualNode(atOnce)) faults.push(["differs", shown]);
            for (const each of view.element.querySelectorAll("*")) {
                const safe = tags.includes(each.localName)
                    && each.getAttributeNames().every((name) => attributes.includes(name))
                    && (each.localName !== "a" || /^https?:\\/\\//.test(each.getAttribute("href")));
                if (!safe) faults.push(["unsafe", shown]);
            }
        }
        const words = (text) => String(text.match(/w\\d+w/g));
        if (words(view.element.textContent) !== words(text)) faults.push(["loses words", text]);
        return faults.slice(0, 1);
    })"""
    assert page.evaluate(check, [json.dumps(cases), TAGS.split(), ATTRIBUTES.split()]) == []


def test_a_growing_reply_keeps_the_selection_and_leaves_settled_blocks_alone(page):
    grow = """() => {
        const view = new MarkdownView();
        document.body.append(view.element);
        const start = "First\\n\\nSecond\\n\\n```\\nselected";
        view.show(start, true);
        view.element.querySelector("p").append(" (not parsed again)");
        const code = view.element.querySelector("code").firstChild;
        getSelection().setBaseAndExtent(code, 0, code, 8);
        view.show(start + " and more\\n```\\nLast");
        return [getSelection().toString(), view.element.querySelector("p").textContent];
    }"""
    assert page.evaluate(grow) == ["selected", "First (not parsed again)"]


def test_hostile_text_neither_hangs_the_page_nor_nests_without_end(page):
    """At this size, a parser that takes quadratic time runs past the test's time limit."""
    units = ["[", "[a](", "![a](b(", "*a ", "*a _b ", "a* ", "> ", "- ", " ", "\t", "#", "|", "\\"]
    units += ["`", "\n", "http://", "http://a.test/)", '[a](http://b "', "1"]
    texts = [[unit, 300_000 // len(unit), "x"] for unit in units]
    texts += [["*a **b ", 5_000, "c** d* " * 5_000], ["`a` ", 70_000, ""]]
    depths = """(texts) => texts.map(([unit, times, end]) => {
        let depth = 0;
        for (let level = [render(unit.repeat(times) + end, true)]; level.length; depth++) {
            level = level.flatMap((each) => (each.firstElementChild ? [...each.children] : []));
        }
        return depth;
    })"""
    assert max(page.evaluate(depths, texts)) < 64
