/**
 * Warns before a notebook that a sandbox wrote gets a kernel that is not sandboxed.
 *
 * The warning must come before such a kernel even starts: the sandbox can change which kernel a notebook
 * names, and Python imports from the notebook's folder as it starts. JupyterLab has no hook for that, so this
 * wraps the two methods with which a notebook's session starts a kernel.
 */

import { Dialog, Notification, SessionContext, showDialog } from '@jupyterlab/apputils';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { Kernel } from '@jupyterlab/services';
import React from 'react';

import { confirm, showMessage } from './actions';
import { Api, ResponseError } from './api';
import { dateAndTime, inert, messageOf } from './format';
import { Banner } from './views/notice';

const PROVISIONER = 'sandbox-provisioner';
const RISK =
  'A kernel that is not sandboxed gives its code, and the modules in its folder, your files, credentials and network.';

/** A kernel to start by its kernelspec's name, or a running one to join by its id. */
type Choice = Partial<Kernel.IModel>;

export class NotebookGuard {
  /** Why the notebook is not to be trusted, as a sentence. It is null if the notebook has no mark. */
  reason: string | null = null;

  private readonly banner: Banner;
  /** Whether the person has agreed to run this version of the notebook outside a sandbox. */
  private accepted = false;
  private saving = false;
  private checks = Promise.resolve();

  constructor(
    private readonly panel: NotebookPanel,
    private readonly api: Api,
  ) {
    const { sessionContext: session, context } = panel;
    this.banner = new Banner(panel.contentHeader);
    const [start, change] = [session.startKernel.bind(session), session.changeKernel.bind(session)];

    session.startKernel = async () => {
      const preference = session.kernelPreference;
      const { specs } = session.specsManager;
      const wanted = preference.id
        ? { id: preference.id }
        : { name: SessionContext.getDefaultKernel({ specs, preference }) ?? undefined };
      const wouldStart = preference.shouldStart !== false || preference.autoStartDefault;
      const chosen = wouldStart ? await this.choose(wanted) : wanted;
      if (chosen && chosen !== wanted) {
        session.kernelPreference = { ...preference, id: undefined, name: chosen.name };
      }
      return chosen ? start() : false;
    };
    session.changeKernel = async (wanted = {}) => {
      const chosen = await this.choose(wanted.id || wanted.name ? wanted : { name: this.specs?.default });
      return chosen ? change(chosen) : null;
    };

    session.kernelChanged.connect(() => this.check());
    context.saveState.connect((_, state) => (this.saving = state === 'started'));
    context.fileChanged.connect(() => {
      this.accepted &&= this.saving; // Any other change of the file is a reload from disk.
      this.check();
    });
  }

  /** Ask the person to confirm, and remove the notebook's mark. */
  async clear(): Promise<void> {
    const { context } = this.panel;
    await this.load();
    if (!this.reason) {
      Notification.info('This notebook is not marked as written by a sandbox.', { autoClose: 4_000 });
      return;
    }
    const body = (
      <>
        <p>{this.reason}</p>
        <p>
          Clear the mark only if you have read its code. It can then be trusted, and runs on any kernel with
          no warning, until a sandbox writes it again.
        </p>
      </>
    );
    if (await confirm('Clear the Sandbox’s Mark?', body, 'Clear Mark')) {
      try {
        await this.api.clearMark(context.localPath, context.contentsModel?.hash);
      } catch (error) {
        await showMessage('Cannot Clear the Mark', <p>{messageOf(error)}</p>);
      }
      this.check();
    }
  }

  private get specs() {
    return this.panel.sessionContext.specsManager.specs;
  }

  private async load(): Promise<void> {
    try {
      const { written } = await this.api.notebookMark(this.panel.context.localPath);
      this.reason = written && `A sandbox wrote this notebook on ${dateAndTime(written)}.`;
    } catch (error) {
      // Status 404 means that this server keeps no marks, or that the notebook is not one of its files.
      const isAbsent = error instanceof ResponseError && error.status === 404;
      this.reason = isAbsent ? null : `A sandbox may have written this notebook. ${messageOf(error)}`;
    }
  }

  private isSandboxedSpec(name: string): boolean {
    const provisioner = this.specs?.kernelspecs[name]?.metadata?.kernel_provisioner;
    return (provisioner as { provisioner_name?: unknown } | undefined)?.provisioner_name === PROVISIONER;
  }

  private async isSandboxed({ id, name }: Choice): Promise<boolean> {
    const state = id ? await this.api.kernelState(id).catch(() => null) : null;
    if (state?.kind === 'plain' || state?.kind === 'running') {
      return state.kind === 'running';
    }
    return this.isSandboxedSpec(name ?? '');
  }

  /** Returns the kernel to use in place of `wanted`, which may be `wanted` itself, or null for none. */
  private async choose(wanted: Choice): Promise<Choice | null> {
    if (this.accepted || !(wanted.id || wanted.name) || (await this.isSandboxed(wanted))) {
      return wanted;
    }
    await this.load();
    return this.reason && !this.panel.isDisposed ? this.ask(wanted, 'Cancel') : wanted;
  }

  /** The first button is the default, so that a stray Enter cannot agree. */
  private async ask(wanted: Choice, refusal: string): Promise<Choice | null> {
    const names = Object.keys(this.specs?.kernelspecs ?? {}).filter(each => this.isSandboxedSpec(each));
    const name = names.find(each => each === 'sandboxed-python') ?? names[0];
    const anyway = Dialog.warnButton({ label: 'Run Outside the Sandbox' });
    const sandboxed = name ? [Dialog.okButton({ label: 'Use a Sandboxed Kernel' })] : [];
    const { button } = await showDialog({
      title: 'This Kernel Is Not Sandboxed',
      body: (
        <div className="jp-Sandbox-dialog">
          <p>
            <code>{inert(this.panel.context.localPath)}</code>
          </p>
          <p>{this.reason}</p>
          <p>{RISK}</p>
        </div>
      ),
      buttons: [Dialog.cancelButton({ label: refusal }), anyway, ...sandboxed],
      defaultButton: 0,
    });
    this.accepted = button.label === anyway.label;
    return this.accepted ? wanted : button.accept ? { name } : null;
  }

  /** Look at the kernel that the notebook has, which may have been running before it was loaded. */
  private check(): void {
    const next = async (): Promise<void> => {
      const session = this.panel.sessionContext;
      const kernel = this.panel.isDisposed ? null : session.session?.kernel;
      const isExposed = kernel && !(await this.isSandboxed(kernel.model));
      if (isExposed) {
        await this.load();
      }
      this.showBanner(isExposed ? this.reason : null);
      if (isExposed && this.reason && !this.accepted && !this.panel.isDisposed) {
        const chosen = await this.ask(kernel.model, 'Close');
        this.accepted = true; // The banner stays, and the kernel's variables are not lost to a stray key.
        if (chosen && !chosen.id) {
          await session.changeKernel(chosen);
          this.accepted = false;
        }
      }
    };
    this.checks = this.checks.then(next).catch(error => console.error(error));
  }

  private showBanner(reason: string | null): void {
    const notice = {
      text: `${reason} This kernel is not sandboxed.`,
      title: `${reason} ${RISK}`,
      label: 'Clear the mark…',
      act: () => this.clear(),
    };
    this.banner.show(reason ? notice : null);
  }
}
