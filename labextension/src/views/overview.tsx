/** The top of the panel: the sandbox's isolation, its use of each limit, and what it may reach. */

import { addIcon, closeIcon } from '@jupyterlab/ui-components';
import React from 'react';

import * as actions from '../actions';
import type { TimeLimit, Status } from '../api-types';
import { resume } from '../checkpoint-actions';
import { inert, isolationName, size, timeLeft } from '../format';
import type { KernelModel } from '../kernel-model';
import { interruptionOf, summaryOf } from '../kernel-summary';
import { Alert, IconButton } from './components';
import { Persisted } from './persisted';
import { Ports } from './ports';

const NEARLY_FULL = 0.85;
const NEARLY_OVER = 60; // Seconds.
const ON_THE_GATEWAY =
  'The sandbox, its project, its settings and its audit log are on the gateway’s machine. The file browser ' +
  'shows the same files only if the two machines share that folder.';

function Fact(props: { name: string; children: React.ReactNode }): React.JSX.Element {
  return (
    <>
      <dt>{props.name}</dt>
      <dd data-fact={props.name}>{props.children}</dd>
    </>
  );
}

function Meter(props: { name: string; used: number; limit: number | null; text: string }): React.JSX.Element {
  const share = props.limit ? Math.min(1, props.used / props.limit) : 0;
  return (
    <Fact name={props.name}>
      <span
        className="jp-Sandbox-meter"
        role="meter"
        aria-label={props.name}
        aria-valuenow={Math.round(share * 100)}
        aria-valuetext={props.text}
        data-tone={share > NEARLY_FULL ? 'warning' : 'plain'}
      >
        <span style={{ width: `${share * 100}%` }} />
      </span>
      <span className="jp-Sandbox-figure">{props.text}</span>
    </Fact>
  );
}

function bytes(used: number, limit: number | null): string {
  return limit === null ? `${size(used)}, no limit` : `${size(used)} of ${size(limit)}`;
}

function Facts(props: { kernel: KernelModel; status: Status; restart?: () => unknown }): React.JSX.Element {
  const { kernel, status } = props;
  const timer = (name: string, setting: TimeLimit, left: number | null, what: string) => (
    <Fact name={name}>
      <span className="jp-Sandbox-fill" data-tone={left !== null && left < NEARLY_OVER ? 'warning' : 'plain'}>
        {left === null ? 'No limit' : timeLeft(left)}
      </span>
      {left !== null && (
        <IconButton
          icon={addIcon}
          label={`Give ${what} more time`}
          onClick={() => actions.extend(kernel, setting)}
        />
      )}
    </Fact>
  );
  const { project, cpu, cpu_limit, task_left, cell_left, time_left } = status;
  // The task's clock is shown only when it would run out before the others.
  const taskFirst =
    task_left !== null && task_left < Math.min(cell_left ?? 10 * NEARLY_OVER, time_left ?? Infinity);
  return (
    <dl className="jp-Sandbox-facts">
      {kernel.gateway && (
        <Fact name="Gateway">
          <span className="jp-Sandbox-fill" title={ON_THE_GATEWAY}>
            {kernel.gateway}
          </span>
        </Fact>
      )}
      <Fact name="Project">
        {project === null ? (
          'None'
        ) : (
          <span className="jp-Sandbox-path" title={inert(project)}>
            <bdi>{inert(project)}</bdi>
          </span>
        )}
        {status.project_mode === 'ro' && <span className="jp-Sandbox-chip">read-only</span>}
        {status.project_mode === 'staged' && <span className="jp-Sandbox-chip">staged</span>}
      </Fact>
      <Fact name="Hosts">
        <span className="jp-Sandbox-fill jp-Sandbox-hosts">
          {status.allow_hosts.length === 0 && 'None: no network'}
          {status.allow_hosts.map(host => (
            <span className="jp-Sandbox-chip" key={host} title={inert(host)}>
              <span>{inert(host)}</span>
              <IconButton
                icon={closeIcon}
                label={`Revoke ${inert(host)}`}
                onClick={() => actions.revoke(kernel, host)}
              />
            </span>
          ))}
        </span>
        <IconButton icon={addIcon} label="Allow a host" onClick={() => actions.allow(kernel)} />
      </Fact>
      <Ports kernel={kernel} />
      <Meter
        name="Memory"
        used={status.memory}
        limit={status.memory_limit}
        text={bytes(status.memory, status.memory_limit)}
      />
      <Meter
        name="CPU"
        used={cpu}
        limit={cpu_limit}
        text={`${cpu.toFixed(1)} of ${cpu_limit} ${cpu_limit === 1 ? 'core' : 'cores'}`}
      />
      <Meter
        name="Disk"
        used={status.disk}
        limit={status.disk_limit}
        text={bytes(status.disk, status.disk_limit)}
      />
      <Persisted {...props} />
      {timer('Lifetime', 'lifetime', time_left, 'the sandbox')}
      {taskFirst && timer('Task', 'task_timeout', task_left, 'this run of cells')}
      {cell_left !== null && timer('Cell', 'cell_timeout', cell_left, 'the running cell')}
    </dl>
  );
}

/** `restart` is given if the kernel belongs to a tab that can restart it. */
export function Overview(props: { kernel: KernelModel; restart?: () => unknown }): React.JSX.Element {
  const { kernel, restart } = props;
  const { status } = kernel;
  const { tone, icon, label, text } = summaryOf(kernel);
  return (
    <section className="jp-Sandbox-overview" aria-label="Status">
      <div className="jp-Sandbox-state" data-tone={tone}>
        <icon.react tag="span" className="jp-Sandbox-icon" />
        <strong>
          {status && !interruptionOf(kernel)
            ? `Sandboxed in ${status.isolation === 'gvisor' ? '' : 'a '}${isolationName(status.isolation)}`
            : label}
        </strong>
        {status?.state === 'paused' && !kernel.activity ? (
          <button className="jp-Sandbox-link" onClick={() => resume(kernel)}>
            Resume
          </button>
        ) : (
          status && <span className="jp-Sandbox-quiet">{inert(status.profile)} profile</span>
        )}
      </div>
      {status && <Facts kernel={kernel} status={status} restart={restart} />}
      {!status && (kernel.error ? <Alert tone="denied">{text} Trying again…</Alert> : <p>{text}</p>)}
      {kernel.logRemoved && <Alert tone="denied">{text}</Alert>}
      {restart && kernel.needsRestart && (
        <p>
          <button className="jp-mod-styled jp-mod-accept" onClick={restart}>
            Restart
          </button>
        </p>
      )}
      {status?.weaker.map(sentence => (
        <Alert tone="warning" key={sentence}>
          {inert(sentence)}
        </Alert>
      ))}
    </section>
  );
}
