/**
 * What a person can do with checkpoints.
 *
 * A button in a Markdown cell can execute any command, so whatever a command calls here asks first.
 */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import React from 'react';

import { attempt, confirm, Problems, showMessage } from './actions';
import { ResponseError } from './api';
import type { Checkpoint, Group, Rewound } from './api-types';
import type { AppActions } from './app-actions';
import * as points from './checkpoint-model';
import { counted, inert } from './format';
import type { KernelModel } from './kernel-model';
import { titleOf } from './record-labels';

const LISTED_RUNS = 6;
const MAX_LABEL = 200;
const NOTIFICATION = { autoClose: 6_000 };

function Consequences({ kernel, to }: { kernel: KernelModel; to: Checkpoint }): React.JSX.Element {
  const runs = points.runsSince(kernel, to);
  const regained = points.runsRegained(kernel, to).length;
  return (
    <>
      <p>
        The variables and files of <strong>{kernel.name}</strong> go back to how they were at{' '}
        {points.timeOfCheckpoint(to)}. Nothing runs again, and the notebook’s text stays as it is.
      </p>
      {regained > 0 && <p>This brings back what {counted(regained, 'cell')} did.</p>}
      {runs.length > 0 && <p>This takes back {counted(runs.length, 'cell')}:</p>}
      <ul className="jp-Sandbox-runs">
        {runs.slice(0, LISTED_RUNS).map(run => (
          <li key={run.first}>
            <code className="jp-Sandbox-fill">{titleOf(run)}</code>
            {run.counts.files && (
              <span className="jp-Sandbox-quiet">{counted(run.counts.files, 'file')}</span>
            )}
          </li>
        ))}
        {runs.length > LISTED_RUNS && <li>and {(runs.length - LISTED_RUNS).toLocaleString()} more</li>}
      </ul>
      <p className="jp-Sandbox-quiet">
        The present state is saved first, so that you can take the rewind back.
      </p>
    </>
  );
}

/** Gives what to show before forcing a rewind that was refused, or null if force would not help. */
function obstacleOf(error: unknown): React.ReactNode {
  const answer = error instanceof ResponseError ? error.answer : null;
  if (!answer?.conflicts) {
    return answer?.needs_force ? <p>{inert(answer.message)}</p> : null;
  }
  return (
    <>
      <p>Nothing was changed, because of:</p>
      <Problems problems={answer.conflicts} total={answer.total ?? 0} />
      <p>
        If you go ahead, what is overwritten is kept in the undo store. What cannot be restored stays as it
        is.
      </p>
    </>
  );
}

async function report(to: Checkpoint, result: Rewound): Promise<void> {
  const files = result.restored ? `, with ${counted(result.restored, 'change')} to files` : '';
  const done = points.takesRewindBack(to) ? `Took the rewind back${files}.` : `Rewound${files}.`;
  if (result.left_total || result.warnings.length) {
    const body = (
      <>
        <p>{done}</p>
        {result.left_total > 0 && <p>These could not be put back:</p>}
        <Problems problems={result.left} total={result.left_total} />
        {result.warnings.map((text, index) => (
          <p key={index}>{inert(text)}</p>
        ))}
      </>
    );
    await showMessage('The Rewind Is Not Complete', body);
  } else if (points.takesRewindBack(to)) {
    Notification.success(done, NOTIFICATION); // After any other rewind, the notebook has a banner.
  }
}

/** Rewinds without asking, unless something is in the way. */
function rewind(kernel: KernelModel, to: Checkpoint, app: AppActions, force = false): Promise<void> {
  return attempt(kernel, 'Cannot Rewind', async () => {
    let result;
    try {
      const work = () => kernel.api.rewind(kernel.id, to.id, force);
      result = await kernel.during('rewinding', () => app.changingFiles(work));
    } catch (error) {
      const obstacle = !force && obstacleOf(error);
      if (!obstacle) {
        throw error;
      }
      return (await confirm('Rewind Anyway?', obstacle, 'Rewind Anyway')) && rewind(kernel, to, app, true);
    }
    await report(to, result);
  });
}

export async function rewindTo(
  kernel: KernelModel,
  to: Checkpoint,
  app: AppActions,
  title = `Rewind to ${to.label ? `“${inert(to.label)}”` : points.placeOfCheckpoint(to)}?`,
): Promise<void> {
  const [heading, label] = points.takesRewindBack(to)
    ? ['Take the Rewind Back?', 'Take Back']
    : [title, 'Rewind'];
  if (await confirm(heading, <Consequences kernel={kernel} to={to} />, label)) {
    await rewind(kernel, to, app);
  }
}

/** `find` gives the cell's last run. It is called once the log has been read to its end. */
export async function rewindBefore(
  kernel: KernelModel,
  find: () => Group | undefined,
  app: AppActions,
): Promise<void> {
  await kernel.catchUp();
  const run = find();
  const exact = run && points.checkpointBefore(kernel, run);
  if (exact) {
    return rewindTo(kernel, exact, app, 'Rewind to Before This Cell?');
  }
  const [title, reason] = ['Cannot Rewind to This Cell', <p key="reason">{points.whyNot(kernel, run)}</p>];
  const nearest = run && points.nearestBefore(kernel, run);
  const further = nearest && points.checkpointBefore(kernel, nearest);
  if (!further) {
    await showMessage(title, reason);
  } else if (
    await confirm(
      title,
      <>
        {reason}
        <p>The nearest checkpoint is further back.</p>
        <Consequences kernel={kernel} to={further} />
      </>,
      'Rewind Further',
    )
  ) {
    await rewind(kernel, further, app);
  }
}

/** For a banner's button. It asks only if a cell has run since the rewind. */
export async function takeBack(kernel: KernelModel, to: Checkpoint, app: AppActions): Promise<void> {
  await kernel.catchUp();
  await (points.runsSince(kernel, to).length ? rewindTo : rewind)(kernel, to, app);
}

/** For a banner's button. It asks only if work besides that of the cell that was killed would be lost. */
export async function recover(kernel: KernelModel, to: Checkpoint, app: AppActions): Promise<void> {
  await kernel.catchUp();
  const lostAt = kernel.cache.lost?.seq ?? 0;
  const runs = points.runsSince(kernel, to);
  const losesMore = runs.some(run => run.first > lostAt) || runs.slice(0, -1).some(run => run.counts.files);
  await (losesMore ? rewindTo : rewind)(kernel, to, app);
}

export async function take(kernel: KernelModel): Promise<void> {
  let label = '';
  const { button } = await showDialog({
    title: 'Take a Checkpoint',
    body: (
      <label className="jp-Sandbox-dialog">
        <p>
          This saves the variables and files of <strong>{kernel.name}</strong>, until its kernel is shut down.
          Its open network connections are closed.
        </p>
        <input
          className="jp-mod-styled"
          aria-label="Label"
          placeholder="Label (optional)"
          maxLength={MAX_LABEL}
          onChange={event => (label = event.target.value)}
        />
      </label>
    ),
    buttons: [Dialog.cancelButton(), Dialog.okButton({ label: 'Take' })],
    focusNodeSelector: 'input',
  });
  if (button.accept) {
    await attempt(kernel, 'Cannot Take a Checkpoint', async () => {
      await kernel.during('saving', () => kernel.api.checkpoint(kernel.id, label.trim() || null));
      Notification.success('Took a checkpoint.', NOTIFICATION);
    });
  }
}

export async function remove(kernel: KernelModel, checkpoint: Checkpoint): Promise<void> {
  const body = (
    <p>
      <strong>{kernel.name}</strong> can then no longer be rewound to “{points.nameOfCheckpoint(checkpoint)}”.
    </p>
  );
  if (await confirm('Remove the Checkpoint?', body, 'Remove')) {
    await attempt(kernel, 'Cannot Remove the Checkpoint', () =>
      kernel.api.removeCheckpoint(kernel.id, checkpoint.id),
    );
  }
}

export function resume(kernel: KernelModel): Promise<void> {
  return attempt(kernel, 'Cannot Resume', () =>
    kernel.during('resuming', () => kernel.api.resume(kernel.id)),
  );
}
