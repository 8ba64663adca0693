/** Knows each open notebook and console, and tells the panel which of them the person is working in. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { MainAreaWidget, Notification } from '@jupyterlab/apputils';
import { URLExt } from '@jupyterlab/coreutils';
import { NotebookPanel } from '@jupyterlab/notebook';
import type { Widget } from '@lumino/widgets';

import type { Group } from './api-types';
import type { AppActions } from './app-actions';
import { isDocument } from './documents';
import { CellKey, NotebookAdapter } from './notebook-adapter';
import type { PanelModel } from './panel-model';
import { hasSession, SessionAdapter, SessionWidget } from './session-adapter';

/** Notebook 7 has a page for each notebook. The address of a new page names the cell to show after this. */
const CELL_FRAGMENT = '#sandbox-cell&';

export class Sessions {
  private readonly adapters = new Map<Widget, SessionAdapter>();

  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly model: PanelModel,
    private readonly actions: AppActions,
    private readonly show: () => void,
  ) {
    app.shell.currentChanged?.connect(this.followCurrent, this);
    void app.restored.then(() => this.followCurrent());
  }

  of(widget: NotebookPanel): NotebookAdapter;
  of(widget: SessionWidget): SessionAdapter;
  of(widget: SessionWidget): SessionAdapter {
    const known = this.adapters.get(widget);
    if (known) {
      return known;
    }
    const reveal = (group?: Group) => {
      this.model.reveal(adapter, group);
      this.show();
    };
    const adapter: SessionAdapter =
      widget instanceof NotebookPanel
        ? new NotebookAdapter(widget, this.model.api, this.actions, reveal)
        : new SessionAdapter(widget, this.model.api, this.actions, reveal);
    this.adapters.set(widget, adapter);
    widget.disposed.connect(() => {
      this.adapters.delete(widget);
      if (this.model.session === adapter) {
        this.model.follow(null);
        this.followCurrent();
      }
    });
    if (widget instanceof NotebookPanel && location.hash.startsWith(CELL_FRAGMENT)) {
      const query = new URLSearchParams(location.hash);
      void this.showCell(widget, { cell_id: query.get('id') || null, checksum: Number(query.get('sum')) });
    }
    return adapter;
  }

  tick(): void {
    this.adapters.forEach(adapter => adapter.tick());
  }

  /** Show the cell of a run in the log that the panel shows, opening its notebook if need be. */
  async goTo(group: Group): Promise<void> {
    const path = this.model.picked?.log.contents_path;
    if (!path) {
      return this.showCell(this.model.session?.panel, group);
    }
    // Notebook 7 would dispose of this page's notebook if it were asked to open it again.
    const open = [...this.adapters.keys()].find(each => isDocument(each) && each.context.path === path);
    if (open || this.app.name !== 'Jupyter Notebook') {
      const how = { path, kernelPreference: { shouldStart: false } };
      return this.showCell(open ?? (await this.app.commands.execute('docmanager:open', how)), group);
    }
    const page = URLExt.join(this.app.serviceManager.serverSettings.baseUrl, 'notebooks');
    const query = new URLSearchParams({ id: group.cell_id ?? '', sum: String(group.checksum) });
    window.open(`${page}/${URLExt.encodeParts(path)}${CELL_FRAGMENT}${query}`);
  }

  private async showCell(widget: unknown, cell: CellKey): Promise<void> {
    if (widget instanceof NotebookPanel) {
      await widget.revealed;
      if (!widget.isVisible) {
        this.app.shell.activateById(widget.id);
      }
      if (this.of(widget).goTo(cell)) {
        return;
      }
    }
    Notification.info('That cell is not in the notebook any more.', { autoClose: 4_000 });
  }

  /** A tab that runs no code, such as an image or a text file, leaves the panel on the last one that does. */
  private followCurrent(): void {
    const widget = this.app.shell.currentWidget;
    if (!widget || widget.isDisposed) {
      return;
    }
    if (hasSession(widget)) {
      this.model.follow(this.of(widget));
    } else if (widget instanceof MainAreaWidget && widget.content.hasClass('jp-Terminal')) {
      this.model.follow('terminal');
      widget.disposed.connect(this.leaveTerminal, this);
    } else if (isDocument(widget)) {
      // An editor runs code if it has a console, whose session then has the file's path.
      const { path } = widget.context;
      const attached = [...this.adapters.values()].find(each => each.panel.sessionContext.path === path);
      this.model.follow(attached ?? this.model.session);
    }
  }

  private leaveTerminal(): void {
    this.model.follow(this.model.session);
    this.followCurrent();
  }
}
