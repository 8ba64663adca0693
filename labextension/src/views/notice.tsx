/** The line above a notebook or a console that tells of what happened, or is about to, while no cell ran. */

import { ReactWidget } from '@jupyterlab/ui-components';
import type { BoxPanel } from '@lumino/widgets';
import React from 'react';

import * as actions from '../actions';
import { timeLeft } from '../format';
import type { KernelModel } from '../kernel-model';
import { summaryOf } from '../kernel-summary';

const HEIGHT = 30;

export interface Notice {
  text: string;
  /** What the pointer shows, where there is more to say than fits. */
  title?: string;
  label: string;
  act: () => unknown;
}

export function noticeOf(kernel: KernelModel, restart: () => unknown): Notice | null {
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
  return kernel.logRemoved ? { text: summaryOf(kernel).text, label: '', act: restart } : null;
}

/** Shows one notice at a time in a tab's header, and takes no room while there is none. */
export class Banner {
  private widget: ReactWidget | null = null;
  private notice: Notice | null = null;

  constructor(private readonly header: BoxPanel) {}

  show(notice: Notice | null): void {
    this.notice = notice;
    if (!notice || this.header.isDisposed) {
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

  private render(): React.JSX.Element | null {
    const { notice } = this;
    return (
      notice && (
        <p role="alert" data-tone="warning" title={notice.title ?? notice.text}>
          <span className="jp-Sandbox-fill">{notice.text}</span>
          {notice.label && (
            <button className="jp-Sandbox-link" onClick={() => void notice.act()}>
              {notice.label}
            </button>
          )}
        </p>
      )
    );
  }
}
