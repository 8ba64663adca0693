/** What the extension adds to a notebook or a console: the toolbar's indicator, and notices below it. */

import type { ISessionContext, MainAreaWidget } from '@jupyterlab/apputils';
import { ReactWidget, UseSignal } from '@jupyterlab/ui-components';
import { Signal } from '@lumino/signaling';
import type { Widget } from '@lumino/widgets';
import React from 'react';

import * as actions from './actions';
import type { Api } from './api';
import type { Group } from './api-types';
import type { AppActions } from './app-actions';
import { baseName, inert } from './format';
import { KernelModel } from './kernel-model';
import { summaryOf } from './kernel-summary';
import { Banner, noticeOf } from './views/notice';
import { Prompt } from './views/prompt';

/** Milliseconds between refreshes of a visible session's kernel when no kernel message prompts one. */
const BUSY_INTERVAL = 1_500;
const IDLE_INTERVAL = 10_000;
/** Seconds. With less of its lifetime left, an idle sandbox is refreshed as often as a busy one. */
const ENDING_SOON = 320;

/** A tab that runs code on a kernel. */
export type SessionWidget = MainAreaWidget & { readonly sessionContext: ISessionContext };

export function hasSession(widget: Widget): widget is SessionWidget {
  return 'sessionContext' in widget && 'contentHeader' in widget;
}

export class SessionAdapter<T extends SessionWidget = SessionWidget> {
  readonly changed = new Signal<this, void>(this);
  /** The session's kernel or, once that is shut down, its last one. */
  kernel: KernelModel | null = null;

  private readonly banner: Banner;
  private readonly prompt: Prompt;
  private reportedFailure: string | null = null;

  constructor(
    readonly panel: T,
    private readonly api: Api,
    protected readonly app: AppActions,
    protected readonly reveal: (group?: Group) => void,
  ) {
    const { sessionContext } = panel;
    this.banner = new Banner(panel.contentHeader);
    this.prompt = new Prompt(panel);
    sessionContext.kernelChanged.connect(this.follow, this);
    sessionContext.statusChanged.connect(this.follow, this);
    sessionContext.connectionStatusChanged.connect(this.follow, this);
    sessionContext.propertyChanged.connect(this.update, this);
    panel.disposed.connect(() => {
      this.kernel?.cache.close();
      Signal.clearData(this);
    });
    this.follow();
  }

  /** The tab's name, as text that is safe to show. */
  get name(): string {
    const { name, path } = this.panel.sessionContext;
    return inert(name || baseName(path));
  }

  get connected(): boolean {
    return Boolean(this.panel.sessionContext.session?.kernel);
  }

  tick(): void {
    const status = this.kernel?.status;
    const isQuiet =
      (status?.state === 'idle' || status?.state === 'paused') &&
      (status.time_left ?? Infinity) > ENDING_SOON;
    const pace = isQuiet ? IDLE_INTERVAL : BUSY_INTERVAL;
    if (this.kernel && this.connected && this.panel.isVisible && Date.now() - this.kernel.refreshed > pace) {
      void this.kernel.refresh();
    }
  }

  indicator(): ReactWidget {
    const widget = ReactWidget.create(
      <UseSignal signal={this.changed}>{() => this.renderIndicator()}</UseSignal>,
    );
    widget.addClass('jp-Sandbox-indicator');
    return widget;
  }

  /** Asks nothing first, because it is offered only when there are no variables left to lose. */
  async restart(): Promise<void> {
    const session = this.panel.sessionContext;
    await (this.connected ? session.restartKernel() : session.changeKernel({ name: session.prevKernelName }));
  }

  private renderIndicator(): React.JSX.Element | null {
    if (!this.kernel || !this.connected) {
      return null;
    }
    const { tone, icon, label, text } = summaryOf(this.kernel);
    return (
      <button data-tone={tone} title={text} onClick={() => this.reveal()}>
        <icon.react tag="span" className="jp-Sandbox-icon" />
        {label}
      </button>
    );
  }

  /** A kernel's message only prompts a request to the server. Its content is untrusted and never shown. */
  private follow(): void {
    const id = this.panel.sessionContext.session?.kernel?.id;
    if (id && id !== this.kernel?.id) {
      this.kernel?.changed.disconnect(this.update, this);
      this.kernel?.cache.close();
      this.kernel = new KernelModel(this.api, id, () => this.name);
      this.kernel.changed.connect(this.update, this);
    }
    void this.kernel?.refresh();
    this.update();
  }

  private update(): void {
    const kernel = this.connected ? this.kernel : null;
    this.prompt.follow(kernel);
    this.banner.show(kernel && noticeOf(kernel, this.app, () => this.restart()));
    // JupyterLab shows why a new kernel cannot start, but not why a restart cannot.
    const failure = kernel?.failure;
    if (failure && failure.id !== this.reportedFailure && this.panel.isVisible) {
      this.reportedFailure = failure.id;
      void actions.showMessage('Error Starting Kernel', <p>{inert(failure.message, '\n')}</p>);
    }
    this.changed.emit();
  }
}
