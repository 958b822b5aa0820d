"""Markdown is formatted, no character of an answer is lost, and nothing in one runs or loads."""

import pytest

from tests.support.chat_page import QUESTION

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
UNCHANGED = [
    "2**3 + 4**2",
    "a*b*c, x**2 + y**2 and (a+b)*(c+d)*(e+f)",
    "2 * 3 * 4, 2 ** 3 ** 2 and 2**-1 + 3**-1",
    "f(*args, **kwargs) returns x*y",
    "src/*/tests/*/conftest.py, *.py, *.js and **/*.md",
    """COUNT(*), COUNT(*), "*", "*", (*.py), (*.js), a/**/b/**/c and .*x.*""",
    "__init__, __name__ and snake_case_name",
    r"C:\Users\.cache, \\host\share and ^\d+\.\d+$",
    r"\(a_{1} * b_{2}\), \[\{x\} \\ *y*\] and $x_{i} + y_{j}$",
    "$$\na\n=\nb\n$$",
    "&lt; is <, and <b> is a tag",
    "[1]: https://example.com/a%20b",
    "two\nlines",
    "[run](javascript:alert(1)), [local](/metrics) and ![inline](data:image/png;base64,AAAA)",
    MARKUP,
]
FORMATTED = {
    "**bold**, *it*, _em_ and ~~no~~": (
        "<p><strong>bold</strong>, <em>it</em>, <em>em</em> and <s>no</s></p>"
    ),
    "**So 2**3 is 8**": "<p><strong>So 2**3 is 8</strong></p>",
    "'**yes**/**no**'": "<p>'<strong>yes</strong>/<strong>no</strong>'</p>",
    "这是**重点**内容": "<p>这是<strong>重点</strong>内容</p>",
    r"\*plain\*": "<p>*plain*</p>",
    "```ls -la```": "<p><code>ls -la</code></p>",
    "## Steps\n> Note": "<h2>Steps</h2><blockquote><p>Note</p></blockquote>",
    "2. a\n5. b\n   - c": (
        '<ol><li value="2"><p>a</p></li><li value="5"><p>b</p><ul><li><p>c</p></li></ul></li></ol>'
    ),
    "| a | b |\n|-|-:|\n| 1 | `x|y` z |": (
        '<div class="table"><table><thead><tr><th>a</th><th data-align="right">b</th></tr></thead>'
        '<tbody><tr><td>1</td><td data-align="right"><code>x|y</code> z</td></tr></tbody>'
        "</table></div>"
    ),
    "![a cat](https://example.com/cat.png)": (
        '<p><a href="https://example.com/cat.png" target="_blank" rel="noopener noreferrer">'
        "a cat</a></p>"
    ),
}
FORMAT = """async ([texts, property]) => {
  const { formatted } = await import("./page/markdown.js");
  return texts.map((text) => formatted(text)[property]);
}"""
STREAM = """async (text) => {
  const [{ formatted }, { patch }] = await Promise.all(
    ["markdown", "dom"].map((name) => import(`./page/${name}.js`)));
  const shown = formatted("");
  for (let end = 0; end <= text.length; end++) {
    patch(shown, formatted(text.slice(0, end)));
    if (!shown.isEqualNode(formatted(text.slice(0, end)))) return text.slice(0, end);
  }
}"""


def test_markdown_is_formatted_and_code_and_arithmetic_are_not(tab):
    assert tab.page.evaluate(FORMAT, [UNCHANGED, "textContent"]) == UNCHANGED
    assert tab.page.evaluate(FORMAT, [list(FORMATTED), "innerHTML"]) == list(FORMATTED.values())
    assert tab.page.evaluate(STREAM, "\n\n".join(FORMATTED)) is None


def test_markup_from_the_user_or_the_model_stays_text(open_tab, context, api):
    urls = []
    context.on("request", lambda request: urls.append(request.url))
    tab = open_tab().play_the_model()
    tab.say(MARKUP)
    tab.request()
    tab.write(MARKUP, "reasoning")
    tab.write(f"{MARKUP} `{MARKUP}` ![x](http://127.0.0.1/x.png)\n```{MARKUP}\n{MARKUP}\n```")
    tab.finish()
    assert [turn.count(MARKUP) for turn in tab.turns()] == [1, 4]
    assert tab.page.locator(".thought div").is_hidden()
    tab.page.get_by_text("Reasoning").click()
    assert tab.page.locator(".thought div").inner_text() == MARKUP
    assert tab.page.locator("body :is(img, script)").count() == 0
    assert tab.page.title() == "halfbyte"
    assert all(url.startswith(f"{api.url}/") for url in urls)
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>'")


def test_answers_and_code_are_copied_as_written(tab, context):
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    answer = "**Run**\n```py\nif a:\n\tb()\n```\n```sh ls -la\n```"
    tab.play_the_model().exchange(QUESTION, answer)
    tab.page.evaluate("window.clipboard = navigator.clipboard")

    def copied(button):
        button.click()
        button.and_(tab.page.locator("[data-copied]:focus")).wait_for()
        return tab.page.evaluate("clipboard.readText()")

    assert copied(tab.button("Copy answer")) == answer
    assert copied(tab.button("Copy code").last) == "ls -la"
    # This is how a page finds it over plain HTTP on a network.
    tab.page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    assert copied(tab.button("Copy code").first) == "if a:\n\tb()"


def test_streaming_keeps_the_selection_the_scroll_position_and_an_unfolded_thought(tab):
    page = tab.play_the_model().page
    lines = "".join(f"- item {number}\n" for number in range(60))

    def grow(text, marker):
        """Returns how far the view is from the top and from the end, once the text is drawn."""
        tab.write(f"{text}{marker}")
        tab.see(".text", marker)
        return page.locator("#scroller").evaluate("""async (view) => {
          for (const _ of "12") await new Promise(requestAnimationFrame);
          return [view.scrollTop, view.scrollHeight - view.scrollTop - view.clientHeight];
        }""")

    tab.say(QUESTION)
    tab.request()
    tab.write("Hm.", "reasoning")
    page.get_by_text("Reasoning").click()
    top, _ = grow(lines, "\nunfolded")
    assert top == 0
    tab.button("↓ Latest").click()
    top, left = grow(f"\n{lines}", "\nfollowed")
    assert left < 1 < top

    page.locator("#scroller").evaluate("(view) => view.scrollBy(0, -30)")
    assert grow(f"\n{lines}", "\nchosen words")[0] == top - 30

    tab.button("↓ Latest").click()
    page.get_by_text("chosen words").dblclick(position={"x": 10, "y": 10})
    top, _ = grow(" and **so", "me")
    assert grow(f" more**\n{lines}", "\nthe end")[0] == top
    tab.finish()
    assert page.evaluate("getSelection().toString()") == "chosen"
    assert page.get_by_text("Hm.").is_visible()
