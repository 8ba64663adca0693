/** The line above a notebook or a console that tells of what happened, or is about to, while no cell ran. */

import { closeIcon, ReactWidget } from '@jupyterlab/ui-components';
import type { BoxPanel } from '@lumino/widgets';
import React from 'react';

import * as actions from '../actions';
import type { AppActions } from '../app-actions';
import { recover, resume, takeBack } from '../checkpoint-actions';
import * as points from '../checkpoint-model';
import { counted, timeLeft } from '../format';
import type { KernelModel } from '../kernel-model';
import { summaryOf } from '../kernel-summary';
import { IconButton } from './components';

const HEIGHT = 30;

export interface Notice {
  text: string;
  /** What the pointer shows, where there is more to say than fits. */
  title?: string;
  label: string;
  act: () => unknown;
  tone?: 'neutral';
  /** A notice that has a key can be closed. One with the same key is then not shown again. */
  key?: string;
}

const LOSSES = new Map([
  ['memory', 'ran out of memory'],
  ['cell_timeout', 'was stopped at a cell’s time limit'],
  ['task_timeout', 'was stopped at the task’s time limit'],
]);

/** Offers to resume, to recover lost variables, or to take back a rewind after which no cell has run. */
function checkpointNotice(kernel: KernelModel, app: AppActions): Notice | null {
  const { lost, rewound, groups } = kernel.cache;
  if (!kernel.hasCheckpoints || kernel.activity) {
    return null;
  }
  if (kernel.status?.state === 'paused') {
    return { text: summaryOf(kernel).text, tone: 'neutral', label: 'Resume', act: () => resume(kernel) };
  }
  const last = points.checkpointOf(kernel, lost?.checkpoint);
  if (lost && last) {
    const cause = LOSSES.get(lost.reason) ?? 'died';
    return {
      text: `The kernel ${cause}. Its variables and files can go back to ${points.timeOfCheckpoint(last)}.`,
      key: `${kernel.id} ${lost.seq}`,
      label: 'Rewind to the last checkpoint',
      act: () => recover(kernel, last, app),
    };
  }
  const [to, back] = [points.checkpointOf(kernel, rewound?.checkpoint), points.wayBack(kernel)];
  const lastRun = groups.find(each => each.cell !== null);
  if (!rewound || !to || !back || points.takesRewindBack(to) || (lastRun?.first ?? 0) > rewound.seq) {
    return null;
  }
  const count = groups.filter(each => each.taken_back).length;
  const marked = count ? ` ${counted(count, 'cell is', 'cells are')} taken back.` : '';
  return {
    text: `Rewound to ${points.timeOfCheckpoint(to)}.${marked}`,
    tone: 'neutral',
    key: `${kernel.id} ${rewound.seq}`,
    label: 'Take Back the Rewind',
    act: () => takeBack(kernel, back, app),
  };
}

export function noticeOf(kernel: KernelModel, app: AppActions, restart: () => unknown): Notice | null {
  const { status } = kernel;
  if (status?.expiring) {
    return {
      text: `${timeLeft(status.time_left ?? 0)} of this sandbox’s lifetime. Its variables are then lost.`,
      label: 'Give more time…',
      act: () => actions.extend(kernel, 'lifetime'),
    };
  }
  if (kernel.needsRestart) {
    return { text: summaryOf(kernel).text, label: 'Restart', act: restart };
  }
  return kernel.logRemoved
    ? { text: summaryOf(kernel).text, label: '', act: restart }
    : checkpointNotice(kernel, app);
}

/** Shows one notice at a time in a tab's header, and takes no room while there is none. */
export class Banner {
  private widget: ReactWidget | null = null;
  private notice: Notice | null = null;
  private closed: string | null = null;

  constructor(private readonly header: BoxPanel) {}

  show(notice: Notice | null): void {
    this.notice = notice;
    if (!notice || notice.key === this.closed || this.header.isDisposed) {
      if (this.widget?.node.contains(document.activeElement)) {
        this.header.parent?.activate();
      }
      this.widget?.dispose();
      this.widget = null;
    } else if (this.widget) {
      this.widget.update();
    } else {
      const render = () => this.render();
      this.widget = new (class extends ReactWidget {
        render = render;
      })();
      this.widget.addClass('jp-Sandbox-banner');
      this.widget.node.style.minHeight = `${HEIGHT}px`; // The header is as high as its widgets ask.
      this.header.addWidget(this.widget);
    }
  }

  private close(): void {
    this.closed = this.notice?.key ?? null;
    this.show(null);
  }

  private render(): React.JSX.Element | null {
    const { notice } = this;
    return (
      notice && (
        <p role="alert" data-tone={notice.tone ?? 'warning'} title={notice.title ?? notice.text}>
          <span className="jp-Sandbox-fill">{notice.text}</span>
          {notice.label && (
            <button className="jp-Sandbox-link" onClick={event => event.detail > 1 || void notice.act()}>
              {notice.label}
            </button>
          )}
          {notice.key && (
            <IconButton icon={closeIcon} label="Close this notice" onClick={() => this.close()} />
          )}
        </p>
      )
    );
  }
}
