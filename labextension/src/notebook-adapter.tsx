/** What the extension adds to a notebook, beyond what a console gets: marks and rewind buttons at its cells. */

import type { Cell } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { ReactWidget } from '@jupyterlab/ui-components';
import type { PanelLayout } from '@lumino/widgets';
import React from 'react';

import type { Api } from './api';
import type { Group } from './api-types';
import type { AppActions } from './app-actions';
import { checksumOf, earlierIds } from './cell-runs';
import { rewindBefore } from './checkpoint-actions';
import { checkpointBefore, whyNot } from './checkpoint-model';
import { hollowShieldIcon } from './icons';
import { countLabels } from './record-labels';
import { RewindButton } from './rewind-button';
import { SessionAdapter } from './session-adapter';
import { CountList } from './views/components';

const FIRST_MINOR_WITH_IDS = 5;

/** What is needed to find the cell of a run. */
export type CellKey = Pick<Group, 'cell_id' | 'checksum'>;

class Mark extends ReactWidget {
  constructor(
    public group: Group,
    private readonly reveal: (group: Group) => void,
  ) {
    super();
    this.addClass('jp-Sandbox-mark');
  }

  render(): React.JSX.Element {
    return (
      <button title="Show what this cell did" onClick={() => this.reveal(this.group)}>
        <hollowShieldIcon.react tag="span" className="jp-Sandbox-icon" />
        <CountList group={this.group} />
      </button>
    );
  }
}

export class NotebookAdapter extends SessionAdapter<NotebookPanel> {
  private readonly marks = new WeakMap<Cell, Mark>();
  private readonly buttons = new WeakMap<Cell, RewindButton>();
  private readonly closedRuns = new WeakMap<Cell, number>();
  private marked: Group[] | undefined;
  private offered = '';
  /** For a notebook that saves no ids: the id that each cell had in the log before it was opened here. */
  private earlier: Map<string, string> | null = null;

  constructor(panel: NotebookPanel, api: Api, app: AppActions, reveal: (group?: Group) => void) {
    super(panel, api, app, reveal);
    this.changed.connect(() => {
      const offered = JSON.stringify([this.kernel?.status?.checkpoints, this.kernel?.saved?.before]);
      if (this.marked !== this.kernel?.cache.groups || this.offered !== offered) {
        this.offered = offered;
        this.mark();
      }
    });
    panel.sessionContext.kernelChanged.connect((_, { oldValue, newValue }) => {
      this.earlier = oldValue?.id === newValue?.id ? this.earlier : null;
    }, this);
    // A cell that is moved or pasted gets a new widget.
    panel.model?.cells.changed.connect(() => requestAnimationFrame(() => this.mark()), this);
    // Reloading the file from disk gives such a notebook's cells new ids too.
    panel.context.fileChanged.connect(() => {
      const known = panel.content.widgets.some(cell => this.runOf(cell));
      this.earlier = known ? this.earlier : null;
      this.mark();
    }, this);
  }

  /** The latest run of a cell on the notebook's kernel. */
  runOf(cell: Cell | null): Group | undefined {
    const [id, runs] = [cell?.model.id ?? '', this.kernel?.cache.runs];
    return runs?.get(id) ?? runs?.get(this.earlier?.get(id) ?? '');
  }

  async rewindBefore(cell: Cell): Promise<void> {
    if (this.kernel) {
      await rewindBefore(this.kernel, () => this.runOf(cell), this.app);
    }
  }

  /** Select and show the cell of a run. Returns false if there is no such cell. */
  goTo({ cell_id: id, checksum }: CellKey): boolean {
    const { content } = this.panel;
    const tests = [
      (cell: Cell) => cell.model.id === id || this.earlier?.get(cell.model.id) === id,
      (cell: Cell) => (!id || !this.savesIds) && checksumOf(cell.model) === checksum,
    ];
    const index = tests.map(test => content.widgets.findIndex(test)).find(each => each >= 0);
    if (index !== undefined) {
      content.deselectAll();
      content.activeCellIndex = index;
      void content.scrollToItem(index).catch(() => undefined); // Another scroll may overtake it.
    }
    return index !== undefined;
  }

  private get savesIds(): boolean {
    return (this.panel.model?.nbformatMinor ?? FIRST_MINOR_WITH_IDS) >= FIRST_MINOR_WITH_IDS;
  }

  private offerRewind(cell: Cell, run: Group | undefined): void {
    const { kernel } = this;
    cell.toggleClass('jp-Sandbox-takenBack', Boolean(run?.taken_back));
    // A run's widgets stay closed even if the rewind is taken back.
    if (run?.taken_back) {
      this.closedRuns.set(cell, run.first);
    }
    cell.toggleClass('jp-Sandbox-widgetsClosed', Boolean(run) && this.closedRuns.get(cell) === run?.first);
    if (!run || !kernel?.hasCheckpoints) {
      this.buttons.get(cell)?.dispose();
      this.buttons.delete(cell);
      return;
    }
    const reason = () => (this.kernel ? whyNot(this.kernel, this.runOf(cell)) : '');
    const button = this.buttons.get(cell) ?? new RewindButton(cell, () => this.rewindBefore(cell), reason);
    this.buttons.set(cell, button);
    button.setPossible(Boolean(checkpointBefore(kernel, run)));
  }

  private mark(): void {
    if (this.panel.isDisposed) {
      return;
    }
    const { widgets } = this.panel.content;
    const cache = this.kernel?.cache;
    this.marked = cache?.groups;
    if (!this.earlier && cache?.loaded && this.panel.context.isReady && !this.savesIds) {
      const cells = widgets.map(cell => cell.model);
      this.earlier = earlierIds(cells, cache.runs);
    }
    this.panel.toggleClass('jp-Sandbox-rewindable', Boolean(this.kernel?.status));
    for (const cell of widgets) {
      const group = this.runOf(cell);
      this.offerRewind(cell, group);
      const mark = this.marks.get(cell);
      if (!group || !countLabels(group).length) {
        mark?.dispose();
        this.marks.delete(cell);
      } else if (!mark) {
        const made = new Mark(group, this.reveal);
        this.marks.set(cell, made);
        // JupyterLab builds a cell's input and output when it scrolls into view. The mark must follow them.
        void cell.ready.then(
          () => cell.isDisposed || made.isDisposed || (cell.layout as PanelLayout).addWidget(made),
        );
      } else if (mark.group !== group) {
        mark.group = group;
        mark.update();
      }
    }
  }
}
