/** Changes that wait outside the project: how many there are, and a dialog that applies or discards them. */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import React, { useEffect, useState } from 'react';

import { attempt, confirm, Problems, showMessage, undo } from '../actions';
import { ResponseError } from '../api';
import type { Change, Selection, StagedChanges } from '../api-types';
import type { AppActions } from '../app-actions';
import { counted, inert, messageOf } from '../format';
import type { KernelModel } from '../kernel-model';
import { Diff, OPEN_CHANGES } from './changes';
import { Alert } from './components';

const NOTIFICATION = { autoClose: 10_000 };

/** With `all`, every change is chosen except those at or beneath a flipped path. Otherwise only those are. */
interface Choice {
  all: boolean;
  flipped: string[];
}

function Chooser(props: {
  kernel: KernelModel;
  first: StagedChanges;
  onChange: (choice: Choice) => void;
}): React.JSX.Element {
  const { kernel, first } = props;
  const [changes, setChanges] = useState<Change[]>(first.changes);
  const [error, setError] = useState<string>();
  const [choice, setChoice] = useState<Choice>({ all: true, flipped: [] });
  const { all, flipped } = choice;
  const choose = (next: Choice) => {
    setChoice(next);
    props.onChange(next);
  };
  const flip = (path: string) => {
    const others = flipped.filter(each => !`${each}/`.startsWith(`${path}/`));
    choose({ all, flipped: flipped.includes(path) ? others : [...others, path] });
  };
  const showMore = () =>
    kernel.api.staged(kernel.id, changes.length).then(
      page =>
        page.version === first.version
          ? setChanges([...changes, ...page.changes])
          : setError('The sandbox has changed more since this list was made. Close it and review again.'),
      failure => setError(messageOf(failure)),
    );
  return (
    <div className="jp-Sandbox-changes">
      <p>The project does not have these changes yet. An apply can be undone.</p>
      <p>
        <label>
          <input
            type="checkbox"
            checked={all && flipped.length === 0}
            onChange={event => choose({ all: event.target.checked, flipped: [] })}
          />{' '}
          All {counted(first.total, 'change')}
        </label>
      </p>
      {error && <Alert tone="denied">{error}</Alert>}
      <div className="jp-Sandbox-diffs">
        {changes.map(change => {
          const withFolder = flipped.some(each => change.path.startsWith(`${each}/`));
          return (
            <div className="jp-Sandbox-choice" key={change.path}>
              <input
                type="checkbox"
                aria-label={`Apply ${inert(change.path)}`}
                checked={all !== (withFolder || flipped.includes(change.path))}
                disabled={withFolder}
                onChange={() => flip(change.path)}
              />
              <Diff change={change} few={first.total <= OPEN_CHANGES} />
            </div>
          );
        })}
        {changes.length < first.total && (
          <a role="button" tabIndex={0} className="jp-Sandbox-link" onClick={showMore} onFocus={showMore}>
            Show more ({(first.total - changes.length).toLocaleString()} left)
          </a>
        )}
      </div>
    </div>
  );
}

async function apply(kernel: KernelModel, chosen: Selection, app: AppActions, force = false): Promise<void> {
  let result;
  try {
    result = await app.changingFiles(() => kernel.api.apply(kernel.id, chosen, force));
  } catch (error) {
    if (!(error instanceof ResponseError) || !error.answer.conflicts) {
      throw error;
    }
    const body = (
      <>
        <p>Nothing was applied, because this would also overwrite other work:</p>
        <Problems problems={error.answer.conflicts} total={error.answer.total ?? 0} />
        <p>If you go ahead, an undo brings back what is overwritten.</p>
      </>
    );
    return (await confirm('Apply Anyway?', body, 'Apply Anyway'))
      ? apply(kernel, chosen, app, true)
      : undefined;
  }
  const { applied, cell, left, left_total, warnings } = result;
  const done = `Applied ${counted(applied, 'change')}.`;
  if (left_total || warnings.length) {
    const body = (
      <>
        <p>{done}</p>
        {left_total > 0 && <p>These are still staged:</p>}
        <Problems problems={left} total={left_total} />
        <p>{inert(warnings.join(' '))}</p>
      </>
    );
    await showMessage('The Apply Is Not Complete', body);
  } else if (applied) {
    const back = { label: 'Undo', callback: () => void undo(kernel, { cell }, app) };
    Notification.success(done, { ...NOTIFICATION, actions: [back] });
  } else {
    Notification.info('Nothing was chosen.', NOTIFICATION);
  }
}

async function review(kernel: KernelModel, app: AppActions): Promise<void> {
  const first = await kernel.api.staged(kernel.id, 0);
  const { version, total } = first;
  let choice: Choice = { all: true, flipped: [] };
  const discard = Dialog.warnButton({ label: 'Discard All…' });
  const { button } = await showDialog({
    title: `Staged Changes of ${kernel.name}`,
    body: (
      <div className="jp-Sandbox-dialog">
        <Chooser kernel={kernel} first={first} onChange={next => (choice = next)} />
      </div>
    ),
    buttons: [Dialog.cancelButton(), discard, Dialog.okButton({ label: 'Apply' })],
    defaultButton: 0,
  });
  if (button.label === discard.label) {
    const body = <p>This drops all {counted(total, 'staged change')}, and cannot be undone.</p>;
    if (await confirm('Discard the Staged Changes?', body, 'Discard')) {
      const { discarded, warnings } = await kernel.api.discard(kernel.id, version);
      Notification.success(
        [`Discarded ${counted(discarded, 'change')}.`, ...warnings].join(' '),
        NOTIFICATION,
      );
    }
  } else if (button.accept) {
    await apply(kernel, { [choice.all ? 'without' : 'paths']: choice.flipped, version }, app);
  }
}

export function Staged({ kernel, app }: { kernel: KernelModel; app: AppActions }): React.JSX.Element | null {
  const { status } = kernel;
  const [found, setFound] = useState<{ id: string; staged: boolean; total?: number; error?: string }>();
  const isAsked = !status || status.project_mode === 'staged';
  // Counting walks the layer, so it waits until no cell runs. An apply, a discard and an undo are all logged.
  const moment = status?.state !== 'busy' && kernel.cache.seq;
  useEffect(() => {
    let wanted = true;
    if (isAsked && (moment !== false || found?.id !== kernel.id)) {
      kernel.api.staged(kernel.id, Number.MAX_SAFE_INTEGER).then(
        ({ staged, total }) => wanted && setFound({ id: kernel.id, staged, total }),
        error => wanted && setFound({ id: kernel.id, staged: Boolean(status), error: messageOf(error) }),
      );
    }
    return () => {
      wanted = false;
    };
  }, [kernel, isAsked, moment]);
  if (!isAsked || found?.id !== kernel.id || !found.staged) {
    return null;
  }
  return (
    <section className="jp-Sandbox-staged" aria-label="Staged changes">
      <span className="jp-Sandbox-fill">
        {found.error ?? (found.total ? counted(found.total, 'staged change') : 'No staged changes')}
      </span>
      {Boolean(found.total) && (
        <button
          className="jp-mod-styled jp-mod-accept"
          onClick={() => attempt(kernel, 'Cannot Do That with the Staged Changes', () => review(kernel, app))}
        >
          Review…
        </button>
      )}
    </section>
  );
}
