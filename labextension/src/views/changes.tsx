/** A cell's changes to the project, as a diff. */

import React, { useEffect, useRef, useState } from 'react';

import type { Change, Entry } from '../api-types';
import { counted, inert } from '../format';
import type { KernelModel } from '../kernel-model';
import { Alert, Placeholder, useRequest } from './components';

/** With more changes than this on a page, or more lines in one, a diff starts closed. */
export const OPEN_CHANGES = 10;
const OPEN_LINES = 200;

function sideOf(entry: Entry): string {
  return entry.kind === 'link' ? `link to ${inert(entry.target)}` : entry.kind;
}

function notesOf({ before, after, ...change }: Change): string {
  const only = after ?? before;
  return [
    before && after && sideOf(before) !== sideOf(after)
      ? `${sideOf(before)} → ${sideOf(after)}`
      : only && only.kind !== 'file' && sideOf(only),
    before &&
      after &&
      before.mode !== after.mode &&
      `mode ${before.mode.toString(8)} → ${after.mode.toString(8)}`,
    change.moved_to && `moved to ${inert(change.moved_to)}`,
    change.moved_from && `moved from ${inert(change.moved_from)}`,
    change.outside && 'also changed from outside',
    change.unrestorable && `cannot be restored: ${inert(change.unrestorable)}`,
  ]
    .filter(Boolean)
    .join('; ');
}

export function Diff({ change, few }: { change: Change; few: boolean }): React.JSX.Element {
  const lines = change.diff.split('\n').slice(0, -1);
  const [open, setOpen] = useState(few && lines.length <= OPEN_LINES);
  return (
    <details open={open} data-empty={!lines.length} onToggle={event => setOpen(event.currentTarget.open)}>
      <summary>
        <span data-change={change.kind}>{change.kind}</span> <code>{inert(change.path)}</code>{' '}
        <span className="jp-Sandbox-quiet">{notesOf(change)}</span>
      </summary>
      {open && lines.length > 0 && (
        <pre>
          {lines.map((line, index) => (
            <span key={index} data-sign={'+-@'.includes(line[0] ?? ' ') ? line[0] : undefined}>
              {inert(line, '\t')}
            </span>
          ))}
        </pre>
      )}
    </details>
  );
}

function Page(props: {
  kernel: KernelModel;
  cell: number;
  only: boolean;
  offset: number;
}): React.JSX.Element {
  const { kernel, cell, only, offset } = props;
  const { answer, error } = useRequest(`${only} ${offset}`, () =>
    kernel.api.changes(kernel.id, cell, only, offset),
  );
  const [more, setMore] = useState(false);
  // The link that asked for this page has gone, so the focus goes on from the page's start.
  const start = useRef<HTMLDivElement>(null);
  useEffect(() => start.current?.focus(), [Boolean(answer)]);
  const anchor = offset > 0 && <div ref={start} tabIndex={-1} />;
  if (!answer) {
    return (
      <>
        {anchor}
        {error ? <Alert tone="denied">{error}</Alert> : <Placeholder>Comparing…</Placeholder>}
      </>
    );
  }
  const next = offset + answer.changes.length;
  return (
    <>
      {anchor}
      {offset === 0 &&
        answer.gaps.map(gap => (
          <Alert tone="warning" key={gap}>
            {inert(gap)}
          </Alert>
        ))}
      {answer.total === 0 && <Placeholder>No files differ.</Placeholder>}
      {answer.changes.map(change => (
        <Diff key={change.path} change={change} few={answer.total <= OPEN_CHANGES} />
      ))}
      {more && <Page {...props} offset={next} />}
      {!more && next < answer.total && (
        <a
          role="button"
          tabIndex={0}
          className="jp-Sandbox-link"
          onClick={() => setMore(true)}
          onFocus={() => setMore(true)}
        >
          Show more ({(answer.total - next).toLocaleString()} left)
        </a>
      )}
    </>
  );
}

export function ChangeList({ kernel, cell }: { kernel: KernelModel; cell: number }): React.JSX.Element {
  const [only, setOnly] = useState(true);
  const { answer } = useRequest('undo', () =>
    kernel.api.changes(kernel.id, cell, false, Number.MAX_SAFE_INTEGER),
  );
  return (
    <div className="jp-Sandbox-changes">
      <p>
        Undo puts the project’s files back as they were before this cell. The kernel’s variables stay as they
        are.
      </p>
      {answer?.applied && (
        <Alert tone="warning">
          Staged changes were applied since. This undo takes only those back out of the project, and they are
          staged again.
        </Alert>
      )}
      {answer && !answer.applied && answer.by_later_cells > 0 && (
        <Alert tone="warning">
          That also takes back {counted(answer.by_later_cells, 'change')} by later cells.{' '}
          <label>
            <input type="checkbox" checked={!only} onChange={event => setOnly(!event.target.checked)} /> Show
            those too
          </label>
        </Alert>
      )}
      {answer?.total === 0 && !answer.applied && (
        <Alert tone="warning">The files are already as they were then.</Alert>
      )}
      <div className="jp-Sandbox-diffs">
        <Page key={String(only)} kernel={kernel} cell={cell} only={only} offset={0} />
      </div>
    </div>
  );
}
