"""Reports in Chromium, and the lines of answer files."""

MARKUP = '</script></div><img src=x onerror="document.title=1"><b>$x^$</b> &amp; {{ 7 * 7 }}'


def opened(browser, path):
    """On a phone's screen, with no network. None of a user's text has become an element."""
    page, requested, errors = (
        browser.new_context(offline=True, viewport={"width": 375, "height": 700}).new_page(),
        [],
        [],
    )
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(path.as_uri())
    assert [url for url in requested if not url.startswith("data:")] == [page.url] and not errors
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.title().endswith(" report") and page.locator("b").count() == 0 and page.locator("script").count() <= 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    return page


def cards(page):
    """The places of those that can be seen, in their order."""
    return page.locator("article:visible .where").all_text_contents()


def answered(line, reference, answer, question=None, media=(), file="x.jsonl", **metrics):
    prompt = [{"role": "user", "content": question or f"Question {line}?"}]
    row = {"file": file, "line": line, "prompt": prompt, "media": list(media), "reference": reference, "answer": answer}
    return row | {"finish_reason": "stop"} | ({"metrics": metrics} if metrics else {})
