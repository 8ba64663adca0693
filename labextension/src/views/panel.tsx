/** The sidebar. */

import { caretLeftIcon, historyIcon, ReactWidget, stopIcon } from '@jupyterlab/ui-components';
import React from 'react';

import * as actions from '../actions';
import type { AppActions } from '../app-actions';
import { focusWithin, keepFocus } from '../focus';
import { inert } from '../format';
import { shieldIcon } from '../icons';
import { summaryOf } from '../kernel-summary';
import { NotebookAdapter } from '../notebook-adapter';
import type { PanelModel } from '../panel-model';
import { Audit } from './audit';
import { Checkpoints } from './checkpoints';
import { Alert, IconButton, Placeholder } from './components';
import { LogList } from './logs';
import { Overview } from './overview';
import { Staged } from './staged';

export class Panel extends ReactWidget {
  constructor(
    private readonly model: PanelModel,
    private readonly app: AppActions,
  ) {
    super();
    this.id = 'jp-sandbox-panel';
    this.title.icon = shieldIcon;
    this.title.caption = 'Sandbox';
    this.addClass('jp-Sandbox');
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', 'Sandbox');
    model.changed.connect(() => this.isVisible && this.update());
    keepFocus(this.node);
  }

  protected onAfterShow(): void {
    this.update();
    void this.model.refresh();
  }

  protected onActivateRequest(): void {
    // Showing the panel requests a render. There is nothing to focus until that render is done.
    requestAnimationFrame(async () => {
      const focused = document.activeElement;
      await this.renderPromise;
      // `renderPromise` resolves only when the page is idle. By then the person may have moved the focus.
      if (document.activeElement === focused || document.activeElement === document.body) {
        focusWithin(this.node);
      }
    });
  }

  render(): React.JSX.Element {
    const { model, app } = this;
    const { listing, picked, session, kernel } = model;
    const name = kernel?.name ?? session?.name ?? '';
    return (
      <>
        <header className="jp-Sandbox-bar">
          {(listing || picked) && (
            <IconButton
              icon={caretLeftIcon}
              label="Back to the active notebook"
              onClick={() => model.pick(null)}
            />
          )}
          <h2>{listing ? 'Audit logs' : 'Sandbox'}</h2>
          <span className="jp-Sandbox-name" title={listing ? '' : name}>
            {listing ? '' : name}
          </span>
          {!listing && kernel?.status && (
            <IconButton icon={stopIcon} label="Stop the sandbox" onClick={() => actions.stop(kernel, app)} />
          )}
          {!listing && (
            <IconButton icon={historyIcon} label="Show all audit logs" onClick={() => model.list(true)} />
          )}
        </header>
        {listing ? <LogList model={model} /> : this.renderKernel()}
      </>
    );
  }

  private renderKernel(): React.JSX.Element {
    const { model, app } = this;
    const { kernel, session, picked } = model;
    const button = (label: string, command: string) => (
      <button className="jp-mod-styled jp-mod-accept" onClick={() => app.run(command)}>
        {label}
      </button>
    );
    if (!kernel && model.inTerminal) {
      return (
        <Placeholder title="Not sandboxed">
          <p>A terminal runs outside every sandbox, with your files, credentials and network.</p>
        </Placeholder>
      );
    }
    if (!kernel) {
      return (
        <Placeholder title={session ? 'No kernel' : 'No notebook'}>
          <p>
            {session ? 'Start' : 'Open a notebook with'} the Sandboxed Python kernel to see here what its code
            does.
          </p>
          {button('Show All Audit Logs', 'sandbox:logs')}
        </Placeholder>
      );
    }
    if (kernel.hasLog) {
      return (
        <>
          {picked && session?.kernel && session.kernel.id !== kernel.id && (
            <Alert tone="warning">This is not the kernel that {session.name} runs on.</Alert>
          )}
          <Overview
            kernel={kernel}
            restart={session?.kernel?.id === kernel.id ? () => session.restart() : undefined}
          />
          <Staged kernel={kernel} app={app} />
          <Checkpoints kernel={kernel} app={app} />
          <Audit key={kernel.id} model={model} kernel={kernel} app={app} />
        </>
      );
    }
    const { label, text, tone } = summaryOf(kernel);
    const { state } = kernel;
    return (
      <Placeholder title={label}>
        <p>{text}</p>
        {state?.kind === 'remote' && state.listed_as_sandboxed && (
          <>
            {state.reason && <p>{inert(state.reason)}</p>}
            <p>The project’s files and the audit log are on that machine.</p>
            <p>
              To read the log, run there: <code>jupyter sandbox audit show {kernel.id.slice(0, 8)}</code>
            </p>
          </>
        )}
        {tone === 'exposed' &&
          !picked &&
          button(
            'Change Kernel…',
            `${session instanceof NotebookAdapter ? 'notebook' : 'console'}:change-kernel`,
          )}
      </Placeholder>
    );
  }
}
