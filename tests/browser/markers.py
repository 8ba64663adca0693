"""Runs the routes in a notebook, and sees which have fired."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect

from tests.browser.routes import ROUTES, SETUP


class Markers:
    """Its server notes the paths that it is asked for."""

    def __init__(self):
        requested = self.requested = set()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requested.add(self.path.lstrip("/"))
                self.send_error(404)

            def log_message(self, *arguments):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def cells(self):
        return [
            SETUP,
            *(
                route.code.replace("FLAG", f"fired[`{name}`]=1").replace("URL", f"{self.url}/{name}")
                for name, route in ROUTES.items()
            ),
        ]

    def poke(self, notebook, index, route):
        """Do what a user might do with the output, if it offers the chance."""
        if route.click and (target := notebook.output(index).locator(route.click)).count():
            target.first.dispatch_event("click")
        if route.inspect:
            notebook.cell(index).locator(".cm-line").last.click(position={"x": 10, "y": 5})
            notebook.page.keyboard.press("Shift+Tab")
            notebook.page.locator(".jp-Tooltip").wait_for(state="attached")
            notebook.page.keyboard.press("Escape")

    def has_fired(self, notebook, index, name):
        probe = ROUTES[name].probe or f"fired['{name}']"
        return name in self.requested or bool(notebook.cell(index).evaluate(f"cell => {probe}"))

    def all_fired(self, notebook, inspect):
        """Give each output, which is already in the page, its chance."""
        page = notebook.page
        expect(page.locator(".jp-OutputArea mjx-container").first).to_be_attached()
        expect(page.get_by_text("Loading widget...")).to_have_count(0)
        fired = set()
        for index, (name, route) in enumerate(ROUTES.items(), start=1):
            notebook.select(index)
            self.poke(notebook, index, route._replace(inspect=route.inspect and inspect))
            if self.has_fired(notebook, index, name):
                fired.add(name)
        for chart in page.locator("iframe[title=Chart]").all():
            drawn = chart.content_frame.frame_locator("iframe").locator(".main-svg, svg.marks")
            expect(drawn.first).to_be_attached()
        page.wait_for_timeout(1500)  # For requests and handlers still on their way.
        return fired | self.requested | set(page.evaluate("Object.keys(fired)"))
