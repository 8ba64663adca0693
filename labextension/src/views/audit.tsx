/** The audit log's part of the panel: its badge, its filter, the list and the selection's details. */

import { checkIcon, downloadIcon, HTMLSelect, searchIcon } from '@jupyterlab/ui-components';
import React, { useEffect, useState } from 'react';

import * as actions from '../actions';
import type { Filter } from '../api';
import type { Focus } from '../focus';
import { warningIcon } from '../icons';
import type { Kernel } from '../kernel';
import { inert } from '../text';
import { Details } from './details';
import { List } from './list';
import type { Shell } from './panel';
import { Alert, IconButton, Placeholder } from './parts';

const TYPING_PAUSE = 250; // Milliseconds. Each search reads the whole log.
const KINDS: Record<string, Filter> = {
  All: {},
  Blocked: { verdict: 'denied' },
  Files: { type: 'file' },
  Commands: { type: 'exec' },
  Network: { type: 'net' },
  Limits: { type: 'limit' },
  Outputs: { type: 'output' },
  Policy: { type: 'policy' },
};
const VERDICTS = {
  intact: ['Verified', 'safe'],
  crashed: ['Ended abruptly', 'warning'],
  unproven: ['Unproven', 'warning'],
  tampered: ['Tampered', 'denied'],
} as const;

function Badge({ kernel }: { kernel: Kernel }): React.JSX.Element {
  const { verdict, verifyError } = kernel;
  const [label, tone] = verdict
    ? VERDICTS[verdict.status]
    : verifyError
      ? ['Not verified', 'warning']
      : ['Verifying…', 'quiet'];
  const icon = tone === 'safe' ? checkIcon : warningIcon;
  return (
    <button
      className="jp-Sandbox-badge"
      data-tone={tone}
      title={`${inert(verdict?.text ?? verifyError ?? '')} Click to verify again.`}
      onClick={() => actions.verify(kernel)}
    >
      {tone !== 'quiet' && <icon.react tag="span" className="jp-Sandbox-icon" />}
      {label}
    </button>
  );
}

function Search({ focus }: { focus: Focus }): React.JSX.Element {
  const { filter } = focus;
  const [text, setText] = useState(filter.text ?? '');
  useEffect(() => setText(filter.text ?? ''), [filter]);
  useEffect(() => {
    const changed = () => text !== (focus.filter.text ?? '') && focus.setFilter({ ...focus.filter, text });
    const timer = setTimeout(changed, TYPING_PAUSE);
    return () => clearTimeout(timer);
  }, [text]);
  const kind = Object.entries(KINDS).find(
    ([, each]) => each.type === filter.type && each.verdict === filter.verdict,
  );
  return (
    <div className="jp-Sandbox-search" role="search">
      <label>
        <input
          type="search"
          aria-label="Search the audit log"
          placeholder="Search"
          maxLength={500}
          spellCheck={false}
          value={text}
          onChange={event => setText(event.target.value)}
        />
        <searchIcon.react tag="span" className="jp-Sandbox-icon" />
      </label>
      <HTMLSelect
        aria-label="Kind of record"
        value={kind?.[0]}
        options={Object.keys(KINDS)}
        onChange={event => focus.setFilter({ ...KINDS[event.target.value], text })}
      />
    </div>
  );
}

export function Audit(props: { focus: Focus; kernel: Kernel; shell: Shell }): React.JSX.Element {
  const { focus, kernel, shell } = props;
  const trail = focus.trail ?? kernel.trail;
  const selected = focus.selected && focus.layout.find(focus.selected);
  return (
    <section className="jp-Sandbox-audit" aria-label="Audit log">
      <div className="jp-Sandbox-bar">
        <h2 className="jp-Sandbox-fill">Audit log</h2>
        <Badge kernel={kernel} />
        <IconButton
          icon={downloadIcon}
          label="Export the audit log"
          onClick={() => actions.exportLog(kernel)}
        />
      </div>
      <Search focus={focus} />
      {kernel.verdict?.status === 'tampered' && <Alert tone="denied">{inert(kernel.verdict.text)}</Alert>}
      {trail.error && !kernel.error && <Alert tone="denied">{trail.error}</Alert>}
      {!trail.loaded && !trail.error && (
        <Placeholder>Reading the log…{trail.seq > 0 && ` ${trail.seq.toLocaleString()} records`}</Placeholder>
      )}
      {trail.loaded && trail.groups.length === 0 && (
        <Placeholder>{focus.filtering ? 'No records match.' : 'There are no records yet.'}</Placeholder>
      )}
      {trail.loaded && trail.groups.length > 0 && (
        <List key={JSON.stringify(trail.filter)} focus={focus} kernel={kernel} trail={trail} shell={shell} />
      )}
      {selected && <Details item={selected} focus={focus} kernel={kernel} trail={trail} shell={shell} />}
    </section>
  );
}
