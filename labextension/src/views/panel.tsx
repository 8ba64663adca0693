/** The sidebar. */

import { caretLeftIcon, historyIcon, ReactWidget, stopIcon } from '@jupyterlab/ui-components';
import React from 'react';

import type { Focus } from '../focus';
import { shieldIcon } from '../icons';
import { summaryOf } from '../standing';
import { baseName, inert } from '../text';
import { Audit } from './audit';
import { LogList, nameOf } from './logs';
import { IconButton, Placeholder } from './parts';
import { Overview } from './overview';

/** What the panel asks of the application around it. */
export interface Shell {
  goTo(cellId: string): unknown;
  run(command: string): void;
}

export class Panel extends ReactWidget {
  constructor(
    private readonly focus: Focus,
    private readonly shell: Shell,
  ) {
    super();
    this.id = 'jp-sandbox-panel';
    this.title.icon = shieldIcon;
    this.title.caption = 'Sandbox';
    this.addClass('jp-Sandbox');
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', 'Sandbox');
    focus.changed.connect(() => this.isVisible && this.update());
  }

  protected onAfterShow(): void {
    this.update();
    void this.focus.refresh();
  }

  protected onActivateRequest(): void {
    // After the update that showing it has asked for.
    requestAnimationFrame(() => {
      void this.renderPromise?.then(() => {
        const first =
          this.node.querySelector<HTMLElement>('[role=tree]') ?? this.node.querySelector('button');
        first?.focus();
      });
    });
  }

  render(): React.JSX.Element {
    const { focus, shell } = this;
    const { listing, picked, notebook, kernel } = focus;
    const name = picked ? nameOf(picked.log) : inert(baseName(notebook?.panel.context.path ?? ''));
    return (
      <>
        <header className="jp-Sandbox-bar">
          {(listing || picked) && (
            <IconButton
              icon={caretLeftIcon}
              label="Back to the active notebook"
              onClick={() => focus.pick(null)}
            />
          )}
          <h2>{listing ? 'Audit logs' : 'Sandbox'}</h2>
          <span className="jp-Sandbox-name" title={listing ? '' : name}>
            {listing ? '' : name}
          </span>
          {!listing && kernel?.status && (
            <IconButton icon={stopIcon} label="Stop the sandbox" onClick={() => shell.run('sandbox:stop')} />
          )}
          {!listing && (
            <IconButton icon={historyIcon} label="Show all audit logs" onClick={() => focus.list(true)} />
          )}
        </header>
        {listing ? <LogList focus={focus} /> : this.renderKernel()}
      </>
    );
  }

  private renderKernel(): React.JSX.Element {
    const { focus, shell } = this;
    const { kernel, notebook, picked } = focus;
    const button = (label: string, command: string) => (
      <button className="jp-mod-styled jp-mod-accept" onClick={() => shell.run(command)}>
        {label}
      </button>
    );
    if (!kernel) {
      return (
        <Placeholder title={notebook ? 'No kernel' : 'No notebook'}>
          <p>
            {notebook ? 'Start' : 'Open a notebook with'} the Sandboxed Python kernel to see here what its
            code does.
          </p>
          {button('Show All Audit Logs', 'sandbox:logs')}
        </Placeholder>
      );
    }
    if (kernel.hasLog) {
      return (
        <>
          <Overview kernel={kernel} />
          <Audit key={kernel.id} focus={focus} kernel={kernel} shell={shell} />
        </>
      );
    }
    const { label, text, tone } = summaryOf(kernel);
    const { standing } = kernel;
    return (
      <Placeholder title={label}>
        <p>{text}</p>
        {standing?.kind === 'remote' && standing.listed_as_sandboxed && (
          <>
            <p>
              The project’s files and the audit log are on that machine. The notebook is saved on this one,
              and the kernel does not see the files in this file browser.
            </p>
            <p>
              To read the log, run there: <code>jupyter sandbox audit show {kernel.id.slice(0, 8)}</code>
            </p>
          </>
        )}
        {tone === 'exposed' && !picked && button('Change Kernel…', 'notebook:change-kernel')}
      </Placeholder>
    );
  }
}
