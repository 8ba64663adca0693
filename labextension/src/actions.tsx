/** What a person can do to a kernel. Each action asks for any confirmation and shows its own errors. */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import { HTMLSelect } from '@jupyterlab/ui-components';
import React from 'react';

import { ResponseError } from './api';
import type { AuditRecord, Group, TimeLimit, Problem, UndoTarget } from './api-types';
import type { AppActions } from './app-actions';
import { counted, duration, inert, messageOf } from './format';
import type { KernelModel } from './kernel-model';
import { AllowForm } from './views/allow-form';
import { ChangeList } from './views/changes';

const TIME_LIMITS: Record<TimeLimit, string> = {
  cell_timeout: 'the running cell',
  task_timeout: 'this run of cells',
  lifetime: 'the sandbox',
};
const EXTRA_SECONDS = [60, 300, 1800, 3600, 4 * 3600, 24 * 3600];
const NOTIFICATION = { autoClose: 6_000 };

export async function attempt(
  kernel: KernelModel,
  failure: string,
  work: () => Promise<unknown>,
): Promise<void> {
  try {
    await work();
  } catch (error) {
    await showMessage(failure, <p>{messageOf(error)}</p>);
  }
  void kernel.refresh();
}

export function showMessage(title: string, body: React.ReactNode): Promise<unknown> {
  const buttons = [Dialog.okButton({ label: 'Close' })];
  return showDialog({ title, body: <div className="jp-Sandbox-dialog">{body}</div>, buttons });
}

/** Cancel is the default button, so that a stray Enter cannot confirm a destructive action. */
export async function confirm(title: string, body: React.ReactNode, label: string): Promise<boolean> {
  const { button } = await showDialog({
    title,
    body: <div className="jp-Sandbox-dialog">{body}</div>,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label })],
    defaultButton: 0,
  });
  return button.accept;
}

export function Problems({ problems, total }: { problems: Problem[]; total: number }): React.JSX.Element {
  return (
    <ul>
      {problems.map(({ path, reason }, index) => (
        <li key={index}>
          <code>{inert(path)}</code>: {inert(reason)}
        </li>
      ))}
      {total > problems.length && <li>and {(total - problems.length).toLocaleString()} more</li>}
    </ul>
  );
}

/** If the host is refused, the dialog comes back with the reason and the same text. */
export async function allow(kernel: KernelModel, proposed = '', refusal?: string): Promise<void> {
  let host = proposed;
  const always = Dialog.okButton({ label: 'Always Allow', className: 'jp-Sandbox-secondary' });
  const { button } = await showDialog({
    title: 'Allow a Host',
    body: (
      <AllowForm
        name={kernel.name}
        isRemote={Boolean(kernel.gateway)}
        proposed={proposed}
        refusal={refusal}
        onChange={text => (host = text)}
      />
    ),
    buttons: [Dialog.cancelButton(), always, Dialog.okButton({ label: 'Allow for This Kernel' })],
    focusNodeSelector: 'input',
  });
  if (!button.accept || !host.trim()) {
    return;
  }
  try {
    const answer = await kernel.api.allow(kernel.id, host.trim(), button.label === always.label);
    if (answer.saved_in) {
      const where = kernel.gateway ? ' on the gateway' : '';
      Notification.success(`Saved in ${inert(answer.saved_in)}${where}`, NOTIFICATION);
    }
  } catch (error) {
    await allow(kernel, host, messageOf(error));
  }
  void kernel.refresh();
}

/** A name is blocked when it is looked up, before any port is known. The cell's code may give the port. */
export async function allowBlocked(kernel: KernelModel, record: AuditRecord, group: Group): Promise<void> {
  const rule = record.allow_rule ?? '';
  const start = record.op === 'lookup' && rule === record.host ? group.start : null;
  const code = start && (await kernel.api.record(kernel.id, start).catch(() => null))?.code;
  const addresses = [...String(code).matchAll(/(?<![\w.-])([\w.-]+):(\d{1,5})\b/g)];
  const port = addresses.find(([, host]) => host?.toLowerCase() === rule)?.[2];
  return allow(kernel, port && !['80', '443'].includes(port) ? `${rule}:${port}` : rule);
}

export async function revoke(kernel: KernelModel, host: string): Promise<void> {
  if (!kernel.revoking.has(host)) {
    kernel.revoking.add(host);
    await attempt(kernel, 'Cannot Revoke That Host', () => kernel.api.revoke(kernel.id, host));
    await kernel.refresh(); // Until then the rule is still on display.
    kernel.revoking.delete(host);
  }
}

export async function extend(kernel: KernelModel, setting: TimeLimit): Promise<void> {
  let seconds = setting === 'lifetime' ? 3600 : 300;
  const { button } = await showDialog({
    title: 'Give More Time',
    body: (
      <label className="jp-Sandbox-dialog">
        <p>
          Add to the time left for {TIME_LIMITS[setting]} of <strong>{kernel.name}</strong>:
        </p>
        <HTMLSelect defaultValue={seconds} onChange={event => (seconds = Number(event.target.value))}>
          {EXTRA_SECONDS.map(each => (
            <option key={each} value={each}>
              {duration(each)}
            </option>
          ))}
        </HTMLSelect>
      </label>
    ),
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label: 'Add' })],
  });
  if (button.accept) {
    await attempt(kernel, 'Cannot Give More Time', () => kernel.api.extend(kernel.id, setting, seconds));
  }
}

export async function stop(kernel: KernelModel, { services }: AppActions): Promise<void> {
  const body = (
    <p>
      All that runs in the sandbox of <strong>{kernel.name}</strong> ends at once, and its variables are lost.
      The project and the audit log stay.
    </p>
  );
  if (await confirm('Stop the Sandbox?', body, 'Stop')) {
    await attempt(kernel, 'Cannot Stop the Sandbox', async () => {
      await kernel.api.stop(kernel.id);
      // Without a shutdown, Jupyter would treat the stop as a crash and restart the kernel.
      if ([...services.kernels.running()].some(each => each.id === kernel.id)) {
        await services.kernels.shutdown(kernel.id);
        await services.sessions.refreshRunning();
      }
    });
  }
}

export function exportLog(kernel: KernelModel): Promise<void> {
  return attempt(kernel, 'Cannot Export the Audit Log', async () => {
    const link = document.createElement('a');
    link.href = URL.createObjectURL(await kernel.api.exported(kernel.id));
    link.download = `audit-${kernel.id}.jsonl`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000); // By then the browser has begun to save it.
  });
}

export async function verify(kernel: KernelModel): Promise<void> {
  await kernel.verify();
  const { verdict, verifyError } = kernel;
  await showMessage(
    'Audit Log',
    <>
      {[verdict?.text ?? verifyError, ...(verdict?.notes ?? [])].map((text, index) => (
        <p key={index}>{inert(text)}</p>
      ))}
      {verdict?.head && (
        <p className="jp-Sandbox-quiet">
          {kernel.name}, kernel <code>{kernel.id}</code>, last hash <code>{inert(verdict.head)}</code>
        </p>
      )}
    </>,
  );
}

export async function reviewChanges(kernel: KernelModel, cell: number, app: AppActions): Promise<void> {
  if (
    await confirm(
      `Changes by Cell ${cell} of ${kernel.name}`,
      <ChangeList kernel={kernel} cell={cell} />,
      'Undo',
    )
  ) {
    await undo(kernel, { cell }, app);
  }
}

/** For the palette, whose commands a button in a Markdown cell can execute. */
export async function redo(kernel: KernelModel, app: AppActions): Promise<void> {
  const body = (
    <p>
      This brings back the file changes of <strong>{kernel.name}</strong> that the last undo took back.
    </p>
  );
  if (await confirm('Redo the File Changes?', body, 'Redo')) {
    await undo(kernel, { redo: true }, app);
  }
}

export function undo(kernel: KernelModel, target: UndoTarget, app: AppActions, force = false): Promise<void> {
  const redo = 'redo' in target;
  const word = redo ? 'Redo' : 'Undo';
  return attempt(kernel, `Cannot ${word}`, async () => {
    let result;
    try {
      result = await app.changingFiles(() => kernel.api.undo(kernel.id, target, force));
    } catch (error) {
      if (!(error instanceof ResponseError) || !error.answer.conflicts) {
        throw error;
      }
      const body = (
        <>
          <p>Nothing was touched, because this would also overwrite other work:</p>
          <Problems problems={error.answer.conflicts} total={error.answer.total ?? 0} />
          <p>If you go ahead, what is overwritten is kept in the undo store.</p>
        </>
      );
      return (await confirm(`${word} Anyway?`, body, `${word} Anyway`)) && undo(kernel, target, app, true);
    }
    const done = `${redo ? 'Brought' : 'Took'} back ${counted(result.restored, 'change')}.`;
    if (result.left_total || result.warnings.length) {
      const body = (
        <>
          <p>{done}</p>
          {result.left_total > 0 && <p>These could not be taken back:</p>}
          <Problems problems={result.left} total={result.left_total} />
          {result.warnings.map((text, index) => (
            <p key={index}>{inert(text)}</p>
          ))}
        </>
      );
      await showMessage(`The ${word} Is Not Complete`, body);
    } else if (result.restored) {
      const again = { label: 'Redo', callback: () => void undo(kernel, { redo: true }, app) };
      Notification.success(done, { ...NOTIFICATION, actions: redo ? [] : [again] });
    } else {
      Notification.info('There was nothing to take back.', NOTIFICATION);
    }
  });
}
