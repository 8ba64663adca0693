/** Shows text that a sandboxed kernel wants in a cell, as `%load` does, with a button that writes it there. */

import { CodeCell } from '@jupyterlab/cells';
import { Notebook } from '@jupyterlab/notebook';
import type { IRenderMime } from '@jupyterlab/rendermime-interfaces';
import { Widget } from '@lumino/widgets';

export const CELL_TEXT = 'application/vnd.jupyter-sandbox.cell-text.v1';

// Characters that are invisible, or that change the order in which the others are shown.
const HIDDEN = /(?![\t\n]|\r\n)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

function* ancestors(widget: Widget): Generator<Widget> {
  for (let parent = widget.parent; parent; parent = parent.parent) {
    yield parent;
  }
}

export class CellTextOutput extends Widget implements IRenderMime.IRenderer {
  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const offer = JSON.parse(String(model.data[CELL_TEXT]));
    const text = String(offer.text);
    const replace = offer.replace === true;

    const line = document.createElement('div');
    const button = document.createElement('button');
    button.className = 'jp-Button jp-mod-styled jp-mod-accept';
    button.textContent = replace ? 'Replace This Cell' : 'Add a Cell Below';
    button.onclick = () => {
      if (this.write(text, replace)) {
        model.setData({ data: { 'text/plain': '[sandbox] The text was written into the cell.' } });
      } else {
        line.textContent = '[sandbox] There is no cell here that can be edited. Copy the text instead.';
      }
    };
    line.append('[sandbox] The kernel offers this text for a cell. ', button);

    const preview = document.createElement('pre');
    preview.textContent = text.replace(
      HIDDEN,
      each => `<U+${each.codePointAt(0)?.toString(16).toUpperCase()}>`,
    );
    this.addClass('jp-Sandbox-cellText');
    this.node.replaceChildren(line, preview);
  }

  /** Writes the text where the client would have, and runs nothing. Returns whether it could. */
  private write(text: string, replace: boolean): boolean {
    const around = [...ancestors(this)];
    const cell = around.find(each => each instanceof CodeCell);
    const notebook = around.find(each => each instanceof Notebook);
    if (!notebook) {
      const console = around.find(each => 'promptCell' in each) as { promptCell?: CodeCell } | undefined;
      console?.promptCell?.model.sharedModel.setSource(text);
      return Boolean(console?.promptCell);
    }
    if (!cell || !notebook.model || notebook.model.readOnly || (replace && cell.readOnly)) {
      return false;
    }
    if (replace) {
      cell.model.sharedModel.setSource(text);
    } else {
      const index = notebook.widgets.indexOf(cell) + 1;
      notebook.model.sharedModel.insertCell(index, { cell_type: 'code', source: text, metadata: {} });
    }
    return true;
  }
}
