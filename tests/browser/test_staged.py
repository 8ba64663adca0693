"""The panel lists staged changes, applies all or some of them, and discards them."""

from playwright.sync_api import expect

from .panel import Panel

CHANGE = """import os
open('kept.txt', 'a').write('staged\\n'); os.mkdir('made')
for name in ('made/<b>one', 'made/two', 'other.txt'): open(name, 'w').write('new\\n')"""


def test_review_apply_undo_and_discard(lab, page):
    lab.configure(project_mode="staged")
    (kept := lab.project / "kept.txt").write_text("mine\n")
    notebook = lab.create(page, [CHANGE, "open('late.txt', 'w').close()"])
    panel, kernel_id = Panel(page).open(), notebook.kernel_id
    summary = panel.node.get_by_role("region", name="Staged changes")
    expect(summary).to_have_text("No staged changes")
    notebook.run(0)
    expect(summary).to_contain_text("5 staged changes")

    panel.button("Review…").click()
    expect(panel.dialog).to_contain_text("+staged")
    panel.dialog.get_by_label("Apply made", exact=True).uncheck()
    expect(panel.dialog.get_by_label("Apply made/<b>one")).not_to_be_checked()
    panel.answer("Apply")
    expect(summary).to_contain_text("3 staged changes")
    assert kept.read_text() == "mine\nstaged\n" and not (lab.project / "made").exists()
    page.locator(".jp-toast-button", has_text="Undo").click()
    expect(summary).to_contain_text("5 staged changes")
    assert kept.read_text() == "mine\n"

    panel.button("Review…").click()
    expect(panel.dialog).to_contain_text("All 5 changes")
    notebook.run(1)
    panel.answer("Apply")
    expect(panel.dialog).to_contain_text("changed more since you looked")
    panel.answer("Close")
    assert kept.read_text() == "mine\n"

    lab.end_kernels(page.context.request)
    kept.write_text("edited\n")
    panel.button("Show all audit logs").first.click()
    expect(panel.button(kernel_id[:8])).to_contain_text("has staged changes")
    panel.button(kernel_id[:8]).click()
    panel.button("Review…").click()
    panel.dialog.get_by_label("All 6 changes").uncheck()
    panel.dialog.get_by_label("Apply kept.txt").check()
    panel.answer("Apply")
    expect(panel.dialog).to_contain_text("kept.txt: changed from outside")
    panel.answer("Apply Anyway")
    expect(summary).to_contain_text("5 staged changes")
    assert kept.read_text() == "mine\nstaged\n" and not (lab.project / "other.txt").exists()

    panel.button("Review…").click()
    panel.answer("Discard All…")
    panel.answer("Discard")
    expect(summary).to_have_text("No staged changes")
    kept.unlink()
